"""What each attempt leaves in `post-mortem/`."""

import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from packaging.utils import canonicalize_name

import traincore
from support import closing_ranks
from support.processes import Child, run_script, wait_until
from support.ranks import run_ranks
from support.training import files_in
from traincore._folder.post_mortem import diff, writer

KEY = "0f3a9c1b7e5d2f4a6c8b0d1e3f5a7c9b2d4e6f80"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The folder of the script, away from any repository or git settings of this machine."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (project := tmp_path / "project").mkdir()
    (project / "train.py").touch()  # multiprocessing runs it in each child
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(project / "train.py"), False)
    return project


def left(folder, attempt=1):
    files = (folder / "post-mortem" / f"attempt-{attempt:04d}").iterdir()
    return {file.name: file.read_text(errors="replace") for file in files}


def git(project, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    subprocess.run(command, cwd=project, check=True, capture_output=True)


def commit_and_change(project, changes):
    git(project, "init")
    for name in {"train.py", *changes}:
        (project / name).write_text("old\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Train")
    for name, text in changes.items():
        (project / name).write_bytes(text.encode(errors="surrogateescape"))


def diff_of_a_start(folder, **options):
    with traincore.Run(folder, **{"plugins": [], **options}) as run:
        list(run.train(range(2)))
    return left(folder).get("uncommitted.diff")


def test_a_crash_leaves_its_traceback_warnings_and_alerts(tmp_path, monkeypatch):
    def log_in(key):
        raise KeyError(os.environ["DB_PASSWORD"])

    monkeypatch.setenv("DB_PASSWORD", "s3cr3t-of-the-post-mortem")
    for _ in range(2):
        with suppress(KeyError), traincore.Run(tmp_path, plugins=[]) as run:
            for _ in run.train(range(3)):
                traincore.warn("again and again")
                if run.step == 2:
                    run.alert("odd data\n2026 step 9 alert: \udcff s3cr3t-of-the-post-mortem")
                    log_in(key="0f3a9c1b7e5d2f4a6c8b0d1e3f5a7c9b2d4e6f80")
    files = left(tmp_path, 2)
    assert re.sub(r"(?m)^\S+ ", "", files["messages.log"]).splitlines()[1:] == [
        "step 1 warning: again and again",
        "step 2 alert: odd data",
        "    2026 step 9 alert: \\udcff [hidden]",
    ]
    assert "warning: no checkpoint to resume from" in files["messages.log"].splitlines()[0]
    assert f'File "{__file__}"' in files["traceback.txt"]
    assert 'log_in(key="[hidden]")' in files["traceback.txt"]
    assert files["traceback.txt"].endswith("KeyError: '[hidden]'\n")
    assert left(tmp_path, 1)["traceback.txt"] == files["traceback.txt"]


def test_a_sound_attempt_leaves_only_the_packages(tmp_path, monkeypatch):
    (tmp_path / "old.egg-info").mkdir()
    (tmp_path / "old.egg-info/PKG-INFO").write_text("Name: old\nVersion: 1.2\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    diff_of_a_start(tmp_path / "run")
    traincore.warn("after the run")
    [(name, text)] = left(tmp_path / "run").items()
    names = {canonicalize_name(each.name) for each in importlib.metadata.distributions()}
    assert name == "packages.txt"
    assert set(text.splitlines()) == {f"{it}=={importlib.metadata.version(it)}" for it in names}
    assert "old==1.2\n" in text


def test_a_kill_keeps_the_alerts(tmp_path):
    script = """if True:
        import sys, threading, traincore
        with traincore.Run(sys.argv[1], plugins=[]) as run:
            run.alert("before the kill")
            threading.Event().wait()
    """
    with Child(run_script, script, tmp_path) as child:
        wait_until(lambda: any(it.stat().st_size for it in tmp_path.glob("post*/*/messages.log")))
        os.kill(child.pid, signal.SIGKILL)
    assert "alert: before the kill" in left(tmp_path)["messages.log"]


def test_a_flood_of_alerts_keeps_the_latest_in_bounded_space(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "LOG_SIZE", 1000)
    with traincore.Run(tmp_path, plugins=[]) as run:
        for step in run.train(range(50)):
            run.alert(f"{step} {'x' * 10_000}")
            run._attempt._outputs.post_mortem.flush()  # as each second does
            run._attempt._outputs.post_mortem.flush()  # with nothing new, which must not rotate
    files = left(tmp_path)
    assert "alert: 49 x" in files["messages.log"]
    assert len(files["messages.log"]) + len(files["messages.log.1"]) < 10_000


def test_the_rank_that_failed_leaves_its_own_traceback(tmp_path):
    run_ranks(2, closing_ranks.end_in_each_way, tmp_path, ["rank 1 raises"])
    files = left(tmp_path / "rank 1 raises")
    assert "raise KeyError" in files["traceback-rank-1.txt"]
    assert "rank 1 failed with KeyError" in files["traceback.txt"]


def test_a_folder_that_takes_no_post_mortem_still_trains(tmp_path):
    (tmp_path / "post-mortem").touch()
    with pytest.raises(KeyError), traincore.Run(tmp_path, plugins=[]) as run:  # noqa: PT012
        run.alert("lost")
        raise KeyError


def test_the_diff_brings_the_code_back(project, tmp_path):
    changes = {"train.py": "lr = 3e-4\n", "données 1.txt": "caf\udce9\r\n\x0cno end", "a.yaml": ""}
    commit_and_change(project, changes)
    git(project, "add", "train.py")
    git(project, "config", "color.ui", "always")
    git(project, "config", "diff.noprefix", "true")
    (project / "untracked.py").write_text("unseen")
    before = {name: (project / name).read_bytes() for name in changes}
    assert "unseen" not in diff_of_a_start(tmp_path / "run")
    git(project, "reset", "--hard")
    assert diff_of_a_start(tmp_path / "clean") is None
    git(project, "apply", tmp_path / "run/post-mortem/attempt-0001/uncommitted.diff")
    assert {name: (project / name).read_bytes() for name in changes} == before


def test_the_diff_has_no_secret_and_is_not_mirrored(project, tmp_path):
    changes = {"train.py": f"login(key='{KEY}')\nrare_words = 1\n", "a.yaml": "password: dragon\n"}
    commit_and_change(project, changes | {".env": "A=dragon\n", "my secrets.toml": "a='dragon'"})
    plugins = {"checkpoint": {"mirror": f"file://{tmp_path}/mirror"}}
    text = diff_of_a_start(tmp_path / "run", plugins=plugins)
    assert "+login(key='[hidden]')\n+rare_words = 1\n" in text
    assert "# Left out, since it may hold secrets: a/.env b/.env\n" in text
    assert "dragon" not in text
    mirrored = list(filter(None, files_in(tmp_path / "mirror").values()))
    assert mirrored
    assert not any(b"rare_words" in data for data in mirrored)


def test_long_changes_are_named_and_crowd_out_no_short_one(project, tmp_path):
    changes = {f"data{n}.txt": "a line\n" * 7000 for n in range(6)}
    changes |= {"a.ipynb": "a line\n" * 20_000, "train.py": "lr = 3e-4\n"}
    commit_and_change(project, changes)
    text = diff_of_a_start(tmp_path / "run")
    assert re.findall(r"too long: a/(\S+)", text) == ["a.ipynb", "data4.txt", "data5.txt"]
    assert "+lr = 3e-4\n" in text
    assert len(text) < diff.MOST_IN_ALL


def test_git_is_not_read_for_ever(project, tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "_MOST_READ", 1000)
    commit_and_change(project, {"a.py": "lr = 3e-4\n", "b.txt": "a line\n" * 400_000})
    text = diff_of_a_start(tmp_path / "run")
    assert text.startswith("# More files were changed than fit here.\ndiff --git a/a.py")
    assert text.endswith("+lr = 3e-4\n")
