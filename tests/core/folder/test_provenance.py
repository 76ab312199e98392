"""What `run.json` records of each attempt."""

import json
import os
import platform
import shutil
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import traincore
from traincore._folder import provenance
from traincore._utils import messages

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
SECRET = "s3cr3t-Value-0123"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The folder of the script, away from any repository or git settings of this machine."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setattr(messages, "_secrets", frozenset())
    monkeypatch.setattr(messages, "_secrets_after_names", frozenset())
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text("import traincore\n")
    script_is(monkeypatch, project / "train.py")
    monkeypatch.chdir(tmp_path)
    return project


def script_is(monkeypatch, path):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", path and str(path), raising=False)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder):
    git(folder, "init")
    git(folder, "add", "train.py")
    git(folder, "commit", "--allow-empty", "-m", "Train")
    return git(folder, "rev-parse", "HEAD").strip()


def attempt(folder, **options):
    with traincore.Run(folder / "run", plugins=[], **options):
        pass
    return json.loads((folder / "run/run.json").read_text())["attempts"][-1]


@needs_git
def test_each_attempt_has_its_commit_and_whether_the_tree_was_dirty(project):
    first = commit(project)
    attempt(project)
    attempt(project)  # the run's own folder is in the tree now, untracked
    (project / "train.py").write_text("# changed\n")
    attempt(project)
    git(project, "add", "train.py")
    attempt(project)
    second = commit(project)
    attempt(project)
    git(project, "switch", "--detach", first)
    attempt(project)
    assert [each["git"] for each in traincore.read_run(project / "run").attempts] == [
        {"commit": commit, "dirty": dirty}
        for commit, dirty in zip(
            [first] * 4 + [second, first], [False, False, True, True, False, False], strict=True
        )
    ]


@needs_git
def test_a_script_that_the_commit_lacks_makes_the_tree_dirty(project, monkeypatch):
    head = commit(project)
    (project / "*.py").write_text("")
    script_is(monkeypatch, project / "*.py")
    assert attempt(project)["git"] == {"commit": head, "dirty": True}


@needs_git
def test_a_repository_with_no_commit(project):
    git(project, "init")
    git(project, "add", "train.py")
    assert attempt(project)["git"] == {"commit": None, "dirty": True}


@needs_git
@pytest.mark.parametrize(
    "script", [None, "<stdin>", "lib/site-packages/tool.py", "lib/dist-packages/tool.py"]
)
def test_with_no_script_of_the_users_it_is_the_working_directory(project, monkeypatch, script):
    head = commit(project)
    script_is(monkeypatch, project.parent / script if script and "/" in script else script)
    monkeypatch.chdir(project)
    assert attempt(project)["git"] == {"commit": head, "dirty": False}


@needs_git
def test_the_repository_is_left_as_it_was(project):
    commit(project)
    os.utime(project / "train.py", (1, 1))  # a plain `git status` would refresh the index
    index = (project / ".git/index").read_bytes()
    assert attempt(project)["git"]["dirty"] is False
    assert (project / ".git/index").read_bytes() == index


@pytest.mark.parametrize("case", ["no repository", "broken repository", "no program", "hangs"])
def test_no_git_no_error(project, monkeypatch, capfd, caplog, case):
    if case == "broken repository":
        (project / ".git").write_text("gitdir: nowhere")
    if case == "hangs":
        (project / "git").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 60\n")
        (project / "git").chmod(0o755)
        monkeypatch.setattr(provenance, "_GIT_TIMEOUT", 0.1)
    if case in ("no program", "hangs"):
        monkeypatch.setenv("PATH", str(project))
    assert attempt(project)["git"] is None
    assert (capfd.readouterr(), caplog.messages) == (("", ""), [])


@needs_git
def test_a_tree_too_slow_to_compare_still_has_its_commit(project, monkeypatch):
    head = commit(project)
    slow = f'[ "$2" = status ] && exec {shutil.which("sleep")} 60'
    (project / "git").write_text(f'#!/bin/sh\n{slow}\nexec {shutil.which("git")} "$@"\n')
    (project / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.setattr(provenance, "_GIT_TIMEOUT", 1)
    assert attempt(project)["git"] == {"commit": head, "dirty": None}


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "{}"],
        ["--hf_token={}"],
        ["wandb.password={}"],
        ["--set=wandb.api_key={}"],
        ["--opts", "WANDB.API_KEY", "{}", "LR", "1"],
        ["--env", "A=1,DB_PASSWORD={},B=2"],
        ['{"lr": 1, "api_key": "{}"}'],
        ["--data=https://example.com/a?split=1&access_token={}&b=2"],
        ["--password={}", "--note", "it is {}"],
    ],
)
def test_the_command_line_has_its_secrets_removed(project, monkeypatch, words):
    def command(value):
        return ["train.py", *(word.replace("{}", value) for word in words), "--lr", "0.1"]

    monkeypatch.setattr(sys, "argv", command(SECRET))
    assert attempt(project, hparams={"note": f"a {SECRET}"})["command"] == command("[hidden]")
    assert SECRET not in (project / "run/run.json").read_text()


def test_the_rest_of_the_command_line_is_kept(project, monkeypatch):
    command = ["secret.py", "a", "--max-tokens", "5", "--eos-token=</s>", "--use-token", "--lr=1"]
    command += ["--out", "runs/secret", "b", "--task", "token", "c", "caf\udce9"]
    monkeypatch.setattr(sys, "argv", command)
    assert attempt(project)["command"] == command


@needs_git
def test_a_real_script_started_from_elsewhere(project, tmp_path):
    (project / "train.py").write_text(
        "import traincore\nwith traincore.Run('run', plugins=[]): pass"
    )
    head = commit(project)
    command = [sys.executable, "project/train.py", "--key", SECRET, "--password", "pw"]
    subprocess.run(command, env=os.environ | {"MY_API_KEY": SECRET}, check=True)
    [found] = traincore.read_run(tmp_path / "run").attempts
    assert found["command"] == ["project/train.py", "--key", "[hidden]", "--password", "[hidden]"]
    assert found["git"] == {"commit": head, "dirty": False}
    assert found["versions"] == {
        "python": platform.python_version(),
        "traincore": traincore.__version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "cuda": torch.version.cuda,
    }
    assert found["devices"][0] == f"cpu ({platform.machine()}, {os.cpu_count()} cores)"
    assert found["devices"].count("cuda") == torch.cuda.device_count()


@dataclass
class Optimizer:
    betas: tuple = (0.9, 0.99)
    extra: object = field(default_factory=lambda: Namespace(by_layer={"head": 2}))


@dataclass
class Config:
    lr: float
    optimizer: Optimizer


@pytest.mark.parametrize("kind", [dict, Config, Namespace])
def test_hparams_of_each_kind_nested_in_each_other(project, kind):
    attempt(project, hparams=kind(lr=0.1, optimizer=Optimizer()))
    assert traincore.read_run(project / "run").hparams == {
        "lr": 0.1,
        "optimizer": {"betas": [0.9, 0.99], "extra": {"by_layer": {"head": 2}}},
    }
