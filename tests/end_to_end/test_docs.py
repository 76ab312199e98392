"""The manual's code runs, its links lead somewhere, and its tables match the product."""

import ast
import dataclasses
import inspect
import os
import re
from pathlib import Path

import pytest

import traincore
from support.distributions import install
from support.pages import (
    DOCS,
    code_blocks,
    plugins_turned_on_by,
    python_of,
    readers_variables,
    run_page,
)
from support.processes import run_child
from support.ranks import results, run_page_on_rank, run_ranks
from support.wandb_standin import point_wandb_at
from traincore._plugins.discovery import FIRST_PARTY, Catalog
from traincore._plugins.options import options_of

ROOT = DOCS.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("plugins/*/README.md"), *DOCS.rglob("*.md")])
SCRIPTS = [
    *("other-loops.md", "frozen.md"),
    *("loop.md", "configuration.md", "resuming.md", "media.md", "plugins/checkpoint.md"),
    *("getting-started.md", "plugin-helpers.md", "changing-settings.md"),
]
RUN_BY_OTHER_TESTS = [
    "comparing-runs.md",
    *("../README.md", "fit.md", "ranks.md", "using-a-model.md", "writing-plugins.md"),
    *("api.md", "hooks.md", "plugins/csv.md", "accelerate.md"),
    *("plugins/lightning.md", "fabric.md", "long-runs.md"),
]
WITH_SETTINGS = [
    name
    for name in (os.path.relpath(page, DOCS) for page in PAGES if python_of(page))
    if name not in SCRIPTS + RUN_BY_OTHER_TESTS
]


@pytest.mark.parametrize("page", SCRIPTS)
def test_a_pages_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "traincore" in run_page(page)


def test_the_readmes_loop_runs_and_the_csv_page_reads_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    run = run_page("../README.md", **readers_variables())["run"]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [18, 19, 20]
    with traincore.Run(run.folder, state=run.state) as run:
        run.log({"=a\nb": 1})
    assert list(run_page("plugins/csv.md")["table"].columns[4:]) == ["loss", "=a\nb"]


@pytest.mark.parametrize("page", WITH_SETTINGS)
def test_the_settings_shown_turn_their_plugin_on(page, tmp_path, site, monkeypatch):
    point_wandb_at(None, tmp_path / "home", monkeypatch)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.syspath_prepend(DOCS / "examples/core-plugin-mlflow/src")
    install(site, "example", "from traincore_mlflow import Mlflow", {"mlflow": "Mlflow"})
    child = run_child(plugins_turned_on_by, page, tmp_path)
    assert child.code == 0, child.output
    plugin = Path(page.removesuffix("/README.md")).stem.removeprefix("core-plugin-")
    assert [plugin in names for names in child.result] == [True] * len(python_of(page))


def test_the_code_for_several_ranks_runs(tmp_path):
    results(run_ranks(2, run_page_on_rank, tmp_path, "ranks.md"))
    assert [traincore.load(tmp_path / "runs" / name).step for name in ("ddp", "fsdp")] == [12, 12]


def test_the_config_file_shown_is_accepted(tmp_path):
    [text] = [block.code for block in code_blocks("configuration.md", "Options")]
    (file := tmp_path / "traincore.toml").write_text(text)
    plugins = traincore.Run(tmp_path, plugins=["checkpoint", "tensorboard"], config=file).plugins
    assert (plugins["checkpoint"].every_steps, plugins["checkpoint"].every_seconds) == (500, None)


def table_under(header, page):
    lines = page.read_text().split(f"{header}\n")[1].split("\n\n")[0].splitlines()[1:]
    return {cells[1].strip(" `"): cells[2].strip() for cells in (line.split("|") for line in lines)}


@pytest.mark.parametrize("name", FIRST_PARTY)
def test_a_plugins_table_has_its_options_and_their_defaults(name):
    header, page = "| option | default | meaning |", DOCS / "plugins" / f"{name}.md"
    table = {} if "it has no options" in page.read_text() else table_under(header, page)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
