"""The code on a page of the manual."""

import importlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

import traincore

DOCS = Path(__file__).parents[2] / "docs"


class Block(NamedTuple):
    lead: str
    """The paragraph before it, on one line."""
    language: str
    code: str


def code_blocks(page, heading=None):
    """Those of a page, or those under one of its second-level headings."""
    text = (DOCS / page).read_text()
    if heading is not None:
        [_, rest] = text.split(f"\n## {heading}\n")
        text = rest.split("\n## ")[0]
    pieces = re.split(r"^```(\w*)\n", text, flags=re.MULTILINE)
    texts, languages, codes = pieces[:-1:4], pieces[1::4], pieces[2::4]
    leads = [" ".join(text.strip().split("\n\n")[-1].split()) for text in texts]
    return list(map(Block, leads, languages, codes))


def python_of(page):
    return [block.code for block in code_blocks(page) if block.language == "python"]


def readers_variables():
    """What a page may take for granted."""
    model, batches = torch.nn.Linear(2, 1), [(torch.ones(3, 2), torch.ones(3, 1))]
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    data = {"criterion": torch.nn.MSELoss(), "train_loader": batches, "val_loader": batches}
    return {"torch": torch, "traincore": traincore, "state": state, **state, **data}


def run_page(page, **variables):
    """Run its python blocks in order, as one script, and return the script's variables."""
    for number, code in enumerate(python_of(page), 1):
        exec(compile(code, f"{page}, block {number}", "exec"), variables)
    return variables


def plugins_turned_on_by(page, folder):
    """Run each block, which makes a `Run` or sets `plugins`. Call it in a process of its own."""
    os.chdir(folder)
    variables = readers_variables()
    if "wandb" in page:
        variables["wandb"] = importlib.import_module("wandb")
    runs, make = [], traincore.Run
    traincore.Run = lambda *given, **named: runs.append(make(*given, **named)) or runs[-1]
    for code in python_of(page):
        exec(code, variables)
        if "Run(" not in code:
            traincore.Run("run", plugins=variables.pop("plugins"))
    return [list(run.plugins) for run in runs]
