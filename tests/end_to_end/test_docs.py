"""The manual's code runs, its links lead somewhere, and its tables match the product."""

import ast
import dataclasses
import inspect
import re

import pytest
import torch

import traincore
from support.pages import DOCS, run_page
from support.ranks import results, run_page_on_rank, run_ranks
from traincore._plugins.discovery import FIRST_PARTY, Catalog
from traincore._plugins.options import options_of

PAGES = sorted([DOCS.parent / "README.md", *DOCS.rglob("*.md")])


@pytest.mark.parametrize(
    "page", ["loop.md", "configuration.md", "resuming.md", "plugins/checkpoint.md"]
)
def test_a_pages_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "traincore" in run_page(page)


def test_the_readmes_loop_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batches = torch.nn.Linear(2, 1), [(torch.ones(3, 2), torch.ones(3, 1))]
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "torch": torch}
    names |= {"criterion": torch.nn.MSELoss(), "train_loader": batches, "val_loader": batches}
    exec(re.search(r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text(), re.S)[1], names)
    assert [checkpoint.step for checkpoint in names["run"].checkpoints()] == [18, 19, 20]


def test_the_code_for_several_ranks_runs(tmp_path):
    results(run_ranks(2, run_page_on_rank, tmp_path, "ranks.md"))
    assert [traincore.load(tmp_path / "runs" / name).step for name in ("ddp", "fsdp")] == [12, 12]


def test_the_config_file_shown_is_accepted(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (DOCS / "configuration.md").read_text(), re.S)[1]
    (file := tmp_path / "traincore.toml").write_text(text)
    plugins = traincore.Run(tmp_path, plugins=["checkpoint", "tensorboard"], config=file).plugins
    assert (plugins["checkpoint"].every_steps, plugins["checkpoint"].every_seconds) == (500, None)


def table_under(header, page):
    lines = page.read_text().split(f"{header}\n")[1].split("\n\n")[0].splitlines()[1:]
    return {cells[1].strip(" `"): cells[2].strip() for cells in (line.split("|") for line in lines)}


@pytest.mark.parametrize("name", FIRST_PARTY)
def test_a_plugins_table_has_its_options_and_their_defaults(name):
    table = table_under("| option | default | meaning |", DOCS / "plugins" / f"{name}.md")
    options = options_of(Catalog().find(name).load())
    assert sorted(table) == sorted(options)
    for option in options.values():
        assert option.help
        if option.default not in (None, dataclasses.MISSING):
            shown = ast.literal_eval(table[option.name].strip("`"))
            assert shown in (option.default, list(option.default) if type(shown) is list else None)


def test_the_table_of_runs_arguments_is_whole():
    table = table_under("| argument | default | meaning |", DOCS / "loop.md")
    assert list(table) == list(inspect.signature(traincore.Run).parameters)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
