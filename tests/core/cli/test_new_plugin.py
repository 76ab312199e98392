"""`traincore new-plugin`, and what it makes."""

import errno
import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from support.borrowed_environment import BorrowedEnvironment
from support.distributions import install
from support.training import files_in
from traincore._cli import main
from traincore.testing import curve, train

TRAINING = """
import torch, traincore

weight = torch.ones(1, requires_grad=True)
with traincore.Run("run", plugins=["my-sink", "my-control"]) as run:
    for epoch in run.epochs(2):
        for _ in run.train(range(2)):
            weight.square().backward()
            weight.data -= weight.grad / 4
            weight.grad = None
        for _ in run.evaluate([0]):
            run.log({"loss": weight})
"""
# Reading torch's types would take half a minute, and the templates use none of them.
WITHOUT_TORCH = """
[[tool.mypy.overrides]]
module = ["torch.*", "numpy.*"]
follow_imports = "skip"
follow_imports_for_stubs = true
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_plugin(*arguments):
    return CliRunner().invoke(main, ["new-plugin", *arguments], catch_exceptions=False)


def test_each_kind_installs_passes_its_checks_and_trains_with_no_edit(tmp_path):
    environment = BorrowedEnvironment(tmp_path / "environment")
    environment.run("traincore new-plugin my-sink", tmp_path)
    environment.run("traincore new-plugin my-control --kind control", tmp_path)
    environment.run("pip install ./core-plugin-my-sink ./core-plugin-my-control", tmp_path)

    listed = json.loads(environment.run("traincore list-plugins --json", tmp_path))
    distributions = {row["name"]: row["distribution"] for row in listed}
    assert distributions["my-sink"] == "core-plugin-my-sink"
    assert distributions["my-control"] == "core-plugin-my-control"

    tests = "core-plugin-my-sink/tests core-plugin-my-control/tests"
    assert "24 passed" in environment.run_module(f"pytest {tests}", tmp_path)
    settings = Path("core-plugin-my-sink/pyproject.toml").read_text()
    Path("mypy.toml").write_text(settings + WITHOUT_TORCH)
    checked = environment.run("mypy --config-file mypy.toml core-plugin-*/src", tmp_path)
    assert "no issues found in 2 source files" in checked

    Path("training.py").write_text(TRAINING)
    environment.run_module("training", tmp_path)
    assert list(map(json.loads, Path("run/my-sink.jsonl").read_text().splitlines())) == [
        {"step": 2, "epoch": 0, "val/loss": 0.25},
        {"step": 2, "epoch": 0, "epoch/best": 0.25},
        {"step": 4, "epoch": 1, "val/loss": 0.0625},
        {"step": 4, "epoch": 1, "epoch/best": 0.0625},
    ]


@pytest.mark.parametrize("kind", ["sink", "control"])
def test_any_usable_name_gives_code_that_works_and_passes_ruff(kind):
    # A keyword, names that the templates use, the shortest and the longest.
    for name in ("my-sink", "none", "run", "record", "dashboard", "o", "s3-2", "w" * 40):
        assert new_plugin(name, "--kind", kind).exit_code == 0
        folder = Path(f"core-plugin-{name}")
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        module, _, attribute = project["entry-points"]["traincore.plugins"][name].partition(":")
        made = runpy.run_path(folder / "src" / module / "__init__.py")[attribute]
        trained = train(f"run-{name}", [made()], epochs=1)
        assert curve(trained.records, "epoch/best") or Path(f"run-{name}/{name}.jsonl").read_text()
    for check in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *check, "--no-cache"], check=True)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("My_Sink", "up to 40 of a-z.*Try 'my-sink'"),
        ("../out", "single hyphens.*Try 'out'"),
        ("a--b", "Try 'a-b'"),
        ("core-plugin-neptune", "gets the prefix core-plugin- anyway. Try 'neptune'"),
        ("3d", "start with a letter"),
        ("", "cannot be named ''"),
        ("café", "Try 'my-sink'"),
        ("ok\n", "Try 'ok'"),
        ("a" * 41, "up to 40"),
        ("csv", "taken by core-plugin-csv 0.1.0"),
        ("their-sink", "taken by theirs 1.2"),
        ("packaged", "taken by the installed core-plugin-packaged"),
        ("loose", "taken by the module traincore_loose"),
    ],
)
def test_an_unusable_or_taken_name_is_refused_with_the_reason(name, reason, site, tmp_path):
    install(site, "theirs", "", {"their_sink": "Sink"})
    install(site, "core-plugin-packaged", "", {})
    (site / "traincore_loose.py").touch()
    result = new_plugin(name)
    assert (result.exit_code, files_in(tmp_path)) == (1, {})
    assert re.search(reason, result.stderr), result.stderr


def test_our_names_are_taken_even_if_they_are_not_installed(monkeypatch):
    monkeypatch.setattr("traincore._cli.new_plugin.FIRST_PARTY", ["planned"])
    assert "one of traincore's own plugins" in new_plugin("planned").stderr


@pytest.mark.parametrize(
    "make",
    [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere"), lambda _: new_plugin("mine")],
    ids=["empty folder", "file", "broken link", "earlier plugin"],
)
def test_it_never_overwrites(make, tmp_path):
    make(Path("core-plugin-mine"))
    before = files_in(tmp_path)
    result = new_plugin("mine", "--kind", "control")
    assert (result.exit_code, files_in(tmp_path)) == (1, before)
    assert "core-plugin-mine already exists" in result.stderr


def test_a_full_disk_leaves_no_half_made_package(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail)
    assert "Cannot write core-plugin-mine: No space left" in new_plugin("mine").stderr
    assert files_in(tmp_path) == {}
