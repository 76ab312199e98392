"""`traincore replay`, with a sink that notes all, and then with each of ours."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import pytest
import torch
from click.testing import CliRunner

import traincore
from support.distributions import install
from support.processes import wait_until
from support.slack_standin import SlackStandin
from support.tensorboard_reader import read_media_steps, read_scalars
from support.training import CrashError, files_in
from support.visdom_server import VisdomServer
from support.wandb_standin import WandbStandin, point_wandb_at
from traincore._cli import main
from traincore._sinks import queue, worker

NOTEBOOK = """
    from dataclasses import dataclass
    from traincore import hookimpl, option

    infos, records, outcomes = [], [], []
    before = lambda hook: None

    @dataclass(kw_only=True)
    class Notebook:
        title: str = option("", help="A title.")
        key: str = option("", help="A key.", secret=True)

        @hookimpl
        def open_sink(self, info):
            before("open")
            infos.append((self, info))

        @hookimpl
        def write_records(self, records):
            before("write")
            globals()["records"] += records

        @hookimpl
        def flush_sink(self):
            before("flush")

        @hookimpl
        def close_sink(self, outcome):
            before("close")
            outcomes.append(outcome)
"""


@pytest.fixture
def notebook(site, monkeypatch):
    monkeypatch.setattr(worker, "FIRST_PAUSE", 0.01)
    install(site, "a-notebook", NOTEBOOK, {"notebook": "Notebook"})
    return import_module("a_notebook")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "digits"


def train(folder, steps, *sinks, at=None, then=None):
    """Saves every 4 steps, and calls `then(run)` in step `at`."""
    plugins = [{"checkpoint": {"every_steps": 4}}, *sinks]
    run = traincore.Run(folder, plugins=plugins, hparams={"lr": 0.5}, max_steps=steps)
    with suppress(CrashError, KeyboardInterrupt), run:
        for step in run.train(range(1, 100)):
            if step == at:
                then(run)
            run.log({"loss": step / 4, "weights": traincore.Histogram(torch.ones(2))})


def crash(run):
    raise CrashError("out of memory")


def interrupt(run):
    raise KeyboardInterrupt


def losses(steps):
    return [(step, step / 4) for step in range(1, steps + 1)]


def replay(folder, sink, *options):
    arguments = ["replay", str(folder), "--to", sink, *map(str, options)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def succeeds(*arguments):
    result = replay(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def fails(*arguments):
    result = replay(*arguments)
    assert (result.exit_code > 0, result.stdout) == (True, "")
    return result.stderr


def wait_for_records(folder, count):
    wait_until(lambda: len(traincore.history(folder)) == count)


def test_it_sends_the_history_once_and_leaves_the_run_as_it_was(folder, notebook):
    train(folder, 10, at=7, then=crash)
    train(folder, 10)
    before = files_in(folder)
    output = succeeds(folder, "notebook")
    assert (
        output == "Replayed digits (completed) up to step 10: sent 'notebook' 10 of 10 records.\n"
    )
    assert "0 of 10 records" in succeeds(folder, "notebook")
    assert notebook.records == traincore.history(folder)
    info = notebook.infos[0][1]
    assert (info.run_id, info.attempt, info.cut) == (traincore.read_run(folder).id, 2, 10)
    assert (info.name, info.hparams) == ("digits", {"lr": 0.5})
    assert files_in(folder).items() >= before.items()


def test_runs_and_replays_go_on_from_each_other(folder, notebook):
    train(folder, 4, "notebook")
    train(folder, 8)
    succeeds(folder, "notebook")
    train(folder, 12, "notebook")
    succeeds(folder, "notebook")
    assert [record.step for record in notebook.records] == list(range(1, 13))
    notebook.records.clear()
    succeeds(folder, "notebook", "--all")
    assert notebook.records == traincore.history(folder)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda run: None, ("completed", 8, None)),
        (lambda run: run.request_stop("enough"), ("stopped", 6, "enough")),
        (crash, ("failed", 6, "CrashError: out of memory")),
        (interrupt, ("interrupted", 6, "KeyboardInterrupt")),
    ],
)
def test_it_ends_with_the_recorded_outcome(folder, notebook, then, expected):
    train(folder, 8, at=6, then=then)
    succeeds(folder, "notebook")
    assert [(outcome, outcome.step, outcome.reason) for outcome in notebook.outcomes] == [expected]


@pytest.mark.parametrize("sinks", [[], ["notebook"]])
def test_a_copy_of_a_live_run_counts_as_killed(folder, tmp_path, notebook, sinks):
    def copy(run):
        wait_for_records(folder, 2)
        shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.partial"))

    train(folder, 4, *sinks, at=3, then=copy)
    assert "(killed) up to step 2" in succeeds(tmp_path / "copy", "notebook")
    outcome = notebook.outcomes[-1]
    assert (outcome, outcome.step, outcome.reason) == ("failed", 2, "its process was killed")


def test_during_a_run_but_not_to_a_sink_that_it_writes(folder, notebook):
    def look(run):
        wait_for_records(folder, 5)
        assert "is writing to 'csv' itself" in fails(folder, "csv")
        assert "(running) up to step 5" in succeeds(folder, "notebook")

    train(folder, 8, "csv", at=6, then=look)
    succeeds(folder, "notebook")
    assert notebook.records == traincore.history(folder)
    assert notebook.outcomes == ["stopped", "completed"]
    assert "still going" in notebook.outcomes[0].reason


@pytest.fixture
def held_replay(folder, notebook):
    """Starts a replay that hangs in its first write."""
    entered, release, threads = threading.Event(), threading.Event(), []

    def hang_once(hook):
        if hook == "write" and not entered.is_set():
            threads.append(threading.current_thread())
            entered.set()
            release.wait()

    def start():
        notebook.before = hang_once
        future = pool.submit(main, ["replay", str(folder), "--to=notebook"], standalone_mode=False)
        wait_until(entered.is_set)
        return future, lambda: (release.set(), threads[0].join())

    with ThreadPoolExecutor() as pool:
        yield start
        release.set()


def test_a_replay_keeps_out_others_but_not_a_run_without_the_sink(folder, notebook, held_replay):
    train(folder, 4)
    first, release = held_replay()
    assert "Another replay" in fails(folder, "notebook")
    train(folder, 8)
    release()
    first.result()
    succeeds(folder, "notebook")
    assert notebook.records == traincore.history(folder)


def test_a_run_that_uses_the_sink_cannot_start_meanwhile(folder, notebook, held_replay):
    train(folder, 4, "notebook")
    shutil.rmtree(folder / "sinks")
    held_replay()
    with pytest.raises(traincore.ConfigError, match="another live process"):
        train(folder, 8, "notebook")


def test_it_gives_way_to_a_run_that_turns_the_sink_on(folder, notebook, held_replay):
    train(folder, 4)
    first, release = held_replay()
    train(folder, 8, "notebook")
    assert "now writes to it itself" in str(first.exception())
    cursor = (folder / "sinks/notebook.json").read_text()
    release()
    assert [outcome.step for outcome in notebook.outcomes] == [8]
    assert (folder / "sinks/notebook.json").read_text() == cursor


@pytest.mark.parametrize("broken", ["open", "write", "flush", "close"])
def test_a_failure_is_named_and_the_next_replay_goes_on(folder, notebook, monkeypatch, broken):
    def refuse(hook):
        if hook == broken and (hook != "write" or notebook.records):
            raise OSError("no room for hunter2-hunter2")

    train(folder, 8)
    monkeypatch.setattr(queue, "BATCH_RECORDS", 3)
    monkeypatch.setenv("TRAINCORE_NOTEBOOK__KEY", "hunter2-hunter2")
    notebook.before = refuse
    assert "did not finish: OSError: no room for [hidden]." in fails(folder, "notebook")
    notebook.before = lambda hook: None
    succeeds(folder, "notebook")
    assert notebook.records == traincore.history(folder)


def test_passing_failures_are_ridden_out(folder, notebook, monkeypatch, caplog):
    calls = []

    def flaky(hook):
        calls.append(hook)
        if len(calls) % 3 and hook != "close":
            raise OSError("busy")

    train(folder, 8)
    caplog.clear()
    monkeypatch.setattr(queue, "BATCH_RECORDS", 2)
    notebook.before = flaky
    succeeds(folder, "notebook")
    assert notebook.records == traincore.history(folder)
    assert caplog.messages == ["traincore: sink 'notebook' failed: OSError: busy. Trying again."]


@pytest.mark.parametrize("hung", ["open", "write", "close"])
def test_a_hung_sink_is_given_up(folder, notebook, hung):
    train(folder, 4)
    release = threading.Event()
    notebook.before = lambda hook: hook == hung and release.wait()
    try:
        assert "ran out of time" in fails(folder, "notebook", "--timeout", 0.2)
    finally:
        release.set()


def test_options_come_from_the_file_and_then_the_environment(
    folder, tmp_path, notebook, monkeypatch, caplog
):
    train(folder, 4)
    caplog.clear()
    config = tmp_path / "config.toml"
    config.write_text("[plugins.notebook]\ntitle = 'file'\nkey = 'k'\n[plugins.checkpoint]")
    monkeypatch.setenv("TRAINCORE_PLUGINS", "csv")
    monkeypatch.setenv("TRAINCORE_DISABLE", "notebook")
    succeeds(folder, "notebook", "--config", config)
    monkeypatch.setenv("TRAINCORE_CONFIG", str(config))
    monkeypatch.setenv("TRAINCORE_NOTEBOOK__TITLE", "variable")
    succeeds(folder, "notebook")
    assert [(s.title, s.key) for s, _ in notebook.infos] == [("file", "k"), ("variable", "k")]
    assert (caplog.messages, (folder / "metrics.csv").exists()) == ([], False)
    config.write_text("[plugins.notbook]")
    assert "Did you mean 'notebook'?" in fails(folder, "notebook")


def test_a_mistake_is_named_and_changes_nothing(folder, tmp_path):
    train(folder, 4)
    before = files_in(tmp_path)
    assert f"{tmp_path} is not a run's folder" in fails(tmp_path, "csv")
    assert "is not a run's folder" in fails(tmp_path / "nowhere", "csv")
    assert "Did you mean 'tensorboard'?" in fails(folder, "tensorbord")
    assert "'early-stopping' is not a sink" in fails(folder, "early-stopping")
    assert "needs a webhook or a token" in fails(folder, "slack")
    assert "Cannot read the config file" in fails(folder, "csv", "--config", tmp_path / "none")
    assert "above 0" in fails(folder, "csv", "--timeout", "nan")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("lost", ["all", "start", "end"])
def test_a_sink_is_not_cut_back_to_a_history_that_lost_records(folder, lost):
    train(folder, 4, "csv")
    train(folder, 8, "csv")
    whole = (folder / "metrics.csv").read_bytes()
    first, second = sorted((folder / "history").iterdir())
    if lost == "all":
        shutil.rmtree(folder / "history")
    elif lost == "start":
        first.unlink()
    else:
        os.truncate(second, second.stat().st_size - 3)
    assert ("holds no records" if lost == "all" else "has lost records") in fails(folder, "csv")
    assert (folder / "metrics.csv").read_bytes() == whole
    assert replay(folder, "csv", "--all").exit_code == (lost == "all")


@pytest.mark.parametrize("sink", ["console", "csv", "tensorboard"])
def test_the_command_imports_no_torch(folder, sink):
    train(folder, 4)
    command = [sys.executable, "-X", "importtime", "-m", "traincore", "replay", ".", "--to", sink]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert (f"traincore_{sink}" in imported, "torch" in imported) == (True, False)
    assert "Replayed digits (completed)" in done.stdout


def test_csv_is_kept_completed_or_rebuilt(folder):
    train(folder, 10, "csv", at=7, then=crash)
    train(folder, 10)
    succeeds(folder, "csv")
    replayed = (folder / "metrics.csv").read_text()
    assert [row.split(",")[0] for row in replayed.splitlines()[1:]] == list(map(str, range(1, 11)))
    succeeds(folder, "csv", "--all")
    assert [path.read_text() for path in folder.glob("*.csv")] == [replayed]
    (folder / "metrics.csv").unlink()
    succeeds(folder, "csv")
    assert (folder / "metrics.csv").read_text() == replayed


def test_tensorboard_keeps_its_media_and_shows_each_point_once(folder):
    train(folder, 10, "tensorboard", at=7, then=crash)
    train(folder, 10)
    for options in ([], [], ["--all"]):
        succeeds(folder, "tensorboard", *options)
        assert read_scalars(folder) == {"train/loss": losses(10)}
        assert read_media_steps(folder) == {"train/weights": [1, 2, 3, 4]}
    shutil.rmtree(folder / "tensorboard")
    succeeds(folder, "tensorboard")
    assert read_scalars(folder) == {"train/loss": losses(10)}


def test_visdom_that_is_down_then_up_then_emptied(folder, tmp_path, monkeypatch):
    server = VisdomServer(tmp_path / "visdom")
    monkeypatch.setenv("TRAINCORE_VISDOM__URL", server.url)
    train(folder, 4)
    assert "did not finish" in fails(folder, "visdom")
    with server:
        train(folder, 8, "visdom")
        train(folder, 12)
        succeeds(folder, "visdom")
        assert server.curves("digits") == {"loss": {"train": losses(12)}}
        assert server.pane("digits", "train/weights")
        server.post("delete_env", eid="digits")
        succeeds(folder, "visdom")
        assert server.curves("digits") == {"loss": {"train": losses(12)}}
        assert "completed" in server.status("digits")


def test_wandb_from_a_cluster_with_no_network(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("traincore_wandb.Wandb._ask_the_sdk", lambda self: None)  # a second each
    point_wandb_at(None, tmp_path / "home", monkeypatch)
    train(folder, 4, "wandb")
    with WandbStandin() as server:
        point_wandb_at(server, tmp_path / "home", monkeypatch)
        succeeds(folder, "wandb")
        assert (server.run.curve("train/loss"), server.run.exit_code) == (losses(4), 0)
        train(folder, 12, at=11, then=crash)
        succeeds(folder, "wandb")
    assert (server.run.curve("train/loss"), server.run.exit_code) == (losses(10), 1)
    assert (server.run.id, server.run.config) == (traincore.read_run(folder).id, {"lr": 0.5})


def test_slack_hears_how_the_run_ended(folder, monkeypatch):
    train(folder, 8, at=6, then=crash)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with SlackStandin() as slack:
        monkeypatch.setenv("TRAINCORE_SLACK__WEBHOOK_URL", slack.webhook_options["webhook_url"])
        succeeds(folder, "slack")
        assert slack.texts == ["❌ digits failed at step 6 (replayed): CrashError: out of memory"]
        slack.outage = 500
        assert "did not finish" in fails(folder, "slack")
