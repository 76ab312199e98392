"""The `wandb` sink with the real client: offline by its files, online against a stand-in."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import wave
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import traincore
from support.processes import Child, run_child, run_script, wait_until
from support.servers import hurry_sinks
from support.wandb_reader import curve, read_offline
from support.wandb_standin import API_KEY, WandbStandin, point_wandb_at
from traincore_wandb import Wandb
from traincore_wandb._sync_state import SyncPosition, SyncState

SECRET = "hunter2-is-not-for-uploading"
FLAG = f"--password={SECRET}"

# Trains to step 100, with a checkpoint at 40. It waits in step 48 while there is a file `pause`.
SCRIPT = """
import os, pathlib, random, signal, sys, time
import traincore

def untouched():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    hooks = {"exit": sys.exit, "excepthook": sys.excepthook, "write": sys.stdout.write}
    return {**hooks, **handlers, **os.environ, "random": random.getstate()}

random.seed(0)
plugins = {"checkpoint": {"every_steps": 40, "background": False}}
with traincore.Run(sys.argv[1], plugins=plugins) as run:
    before = untouched()
    for step in run.train(range(1, 101)):
        run.log({"loss": 1 / step})
        while step == 48 and os.path.exists("pause"):
            pathlib.Path(f"paused-{os.getpid()}").touch()
            time.sleep(0.05)
    changed = [name for name, now in untouched().items() if now != before.get(name)]
    assert not changed, changed
assert "wandb" not in sys.modules
print("the end")
"""
UNCHECKED = "from traincore_wandb import Wandb; Wandb._ask_the_sdk = lambda self: None\n"


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Sets the client offline. Call it with a stand-in to go online."""

    def use(server=None):
        point_wandb_at(server, tmp_path / "home", monkeypatch)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "90")  # a busy machine is no outage

    monkeypatch.chdir(tmp_path)
    hurry_sinks(monkeypatch)
    use()
    yield use
    wait_until(lambda: not processes_in(tmp_path))


@pytest.fixture
def server(use):
    with WandbStandin() as server:
        use(server)
        yield server


@pytest.fixture
def folder(tmp_path, use):
    return tmp_path / "digits"


@pytest.fixture
def unchecked(monkeypatch):
    """Spares the second or so that `validate` takes, in tests that are not about it."""
    monkeypatch.setattr(Wandb, "_ask_the_sdk", lambda self: None)


@pytest.fixture
def pause(tmp_path, folder, monkeypatch):
    """Readies the environment for SCRIPT, and gives the file that pauses it."""
    monkeypatch.setenv("TRAINCORE_PLUGINS", "wandb")
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    (file := tmp_path / "pause").touch()
    return file


def kill_when(condition, folder):
    """Only the trainer is killed. The client and its service must follow by themselves."""
    with Child(run_script, UNCHECKED + SCRIPT, folder, FLAG) as trainer:
        wait_until(condition)
        os.kill(trainer.pid, signal.SIGKILL)
        wait_until(lambda: not processes_in(folder.parent))


def processes_in(folder):
    """The live programs that this test started, by id: they work in its own folder.

    The fork server may have started there too, and is left out with its children.
    """
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder and int(process.name) != os.getpid():
                found[int(process.name)] = (process / "cmdline").read_text()
    return {pid: line for pid, line in found.items() if "from multiprocessing." not in line}


def delivered(folder):
    cursor = folder / "sinks" / "wandb.json"
    return json.loads(cursor.read_text())[1] if cursor.exists() else 0


def losses(*steps):
    return [(step, 1 / step) for part in steps for step in part]


def train(run, until):
    for step in run.train(range(1, until + 1)):
        run.log({"loss": 1 / step})


def test_offline_run_has_its_settings_scalars_and_media(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "team")
    monkeypatch.setenv("WANDB_PROJECT", "loses-to-the-option")
    options = {"project": "vision", "group": "g", "tags": ["a", "b"], "notes": "n", "every": 2}
    options["keys"] = ["train/*", "val/*"]
    pixels = np.arange(4 * 5 * 3, dtype=np.uint8).reshape(5, 4, 3) * 4
    pixels = np.tile(pixels, (2, 2, 1))
    hparams = {"optimizer": {"lr": 0.1, "decay": None}, "api_key": SECRET}
    with traincore.Run(folder, hparams=hparams, plugins={"wandb": options}, strict=True) as run:
        for step in run.train(range(1, 5)):
            run.log({"loss": 1 / step, "odd": math.inf})
        for _ in run.evaluate([0]):
            run.log({"loss": 0.5, "image": traincore.Image(pixels, caption="a digit")})
            run.log({"weights": traincore.Histogram(np.arange(2000.0), bins=500)})
            run.log({"text": traincore.Text("<script>é</script>")})
            run.log({"table": traincore.Table([["a", 1], [2.5, None]], columns=["x", "y"])})
            run.log({"sound": traincore.Audio(np.zeros(80), sample_rate=8000)})
            run.log({"../../../../../out": traincore.Image(pixels), "é" * 256: traincore.Text("x")})

    (it,) = read_offline(folder)
    assert (it.id, it.name) == (traincore.read_run(folder).id, "digits")
    assert (it.project, it.entity, it.group) == ("vision", "team", "g")
    assert (it.tags, it.notes) == (["a", "b"], "n")
    assert it.config == {"optimizer": {"lr": 0.1, "decay": None}, "api_key": "[hidden]"}
    assert (it.exit_code, it.summary["traincore_status"]) == (0, "completed")
    assert it.axes["train/*"] == it.axes["val/*"] == "global_step"
    assert it.curve("train/loss") == losses([2, 4])
    assert it.curve("train/odd") == [(2, math.inf), (4, math.inf)]
    assert it.curve("val/loss") == [(4, 0.5)]
    assert it.curve("epoch/loss") == []

    row = it.rows[-1]
    assert row["_timestamp"] == traincore.history(folder)[-1].time
    assert (row["val/image"]["_type"], row["val/image"]["caption"]) == ("image-file", "a digit")
    assert np.array_equal(PIL.Image.open(it.files / row["val/image"]["path"]), pixels)
    histogram = row["val/weights"]
    assert (len(histogram["values"]), sum(histogram["values"])) == (500, 2000)
    assert (len(histogram["bins"]), histogram["bins"][0], histogram["bins"][-1]) == (501, 0, 1999)
    assert "&lt;script&gt;é&lt;/script&gt;" in (it.files / row["val/text"]["path"]).read_text()
    table = json.loads((it.files / row["val/table"]["path"]).read_text())
    assert (table["columns"], table["data"]) == (["x", "y"], [["a", 1], [2.5, None]])
    with wave.open(str(it.files / row["val/sound"]["path"])) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (8000, 80)
    paths = [it.files / v["path"] for v in row.values() if isinstance(v, dict) and "path" in v]
    assert len(paths) == 6
    assert all(path.is_file() and path.resolve().is_relative_to(it.files) for path in paths)
    assert {path.name for path in tmp_path.iterdir()} == {"digits", "home"}
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


def test_offline_kill_loses_no_step_and_the_trainer_is_left_alone(folder, pause):
    for _ in range(4):  # the client flushes every 15 seconds, which may fall just before the kill
        shutil.rmtree(folder, ignore_errors=True)
        kill_when(lambda: delivered(folder) == 47, folder)
        if (kept := len(curve(read_offline(folder), "train/loss"))) < 40:
            break
    assert kept < 40  # the client had taken 47 rows, and they were still in its buffer

    pause.unlink()
    second = run_child(run_script, SCRIPT, folder, FLAG)
    assert (second.output, second.code) == ("the end\n", 0)
    attempts = read_offline(folder)
    assert [attempt.id for attempt in attempts] == [traincore.read_run(folder).id] * 2
    assert curve(attempts, "train/loss") == losses(range(1, 101))
    for file in filter(Path.is_file, (folder / "wandb").rglob("*")):
        assert SECRET.encode() not in file.read_bytes(), file


def test_online_kill_then_preemption_keep_one_run_and_every_step(folder, pause, server, tmp_path):
    kill_when(lambda: server.runs and len(server.run.rows) == 47, folder)

    with Child(run_script, UNCHECKED + SCRIPT, folder, FLAG) as second:
        wait_until((tmp_path / f"paused-{second.pid}").exists)
        wait_until(lambda: len(server.run.rows) >= 47 + 7)
        for pid in (second.pid, *processes_in(tmp_path)):  # as a scheduler does
            os.kill(pid, signal.SIGTERM)
        pause.unlink()
        assert second.wait().code == 143
    assert "wandb" not in second.output
    assert (server.run.preempted, server.run.exit_code) == (True, 1)
    assert server.run.summary["traincore_status"] == "preempted"
    assert server.run.id == traincore.read_run(folder).id
    assert server.run.curve("train/loss") == losses(range(1, 48), range(41, 49))
    assert [row["traincore_attempt"] for row in server.run.rows] == [1] * 47 + [2] * 8

    written = [file.read_bytes() for file in (folder / "wandb").rglob("*") if file.is_file()]
    assert "wandb-metadata.json" in server.uploads
    for data in (*written, *server.bodies):
        assert SECRET.encode() not in data
        assert API_KEY.encode() not in data


def test_what_a_torn_offline_file_and_a_disabled_attempt_lack_is_sent(folder, unchecked):
    plugins = {"checkpoint": {}, "wandb": {}}
    with traincore.Run(folder, plugins=plugins, max_steps=600, strict=True) as run:
        train(run, 700)
    (file,) = (folder / "wandb").glob("offline-run-*/*.wandb")
    os.truncate(file, file.stat().st_size // 2)
    (folder / "sinks" / "wandb" / "ledger.json").unlink()  # as if it had never closed
    assert 100 < len(curve(read_offline(folder), "train/loss")) < 400

    disabled = plugins | {"wandb": {"mode": "disabled"}}
    with traincore.Run(folder, plugins=disabled, max_steps=650, strict=True) as run:
        train(run, 700)
    with traincore.Run(folder, plugins=plugins, strict=True) as run:
        train(run, 700)
    assert curve(read_offline(folder), "train/loss") == losses(range(1, 701))


def test_a_dead_service_is_replaced_and_ctrl_c_is_no_preemption(folder, unchecked, tmp_path):
    def interrupted():
        with traincore.Run(folder, plugins=["wandb"], strict=True) as run:
            for step in run.train(range(1, 21)):
                run.log({"loss": 1 / step})
                if step == 10:
                    wait_until(lambda: delivered(folder) == 9)
                    (service,) = [
                        p for p, it in processes_in(tmp_path).items() if "bin/wandb-core" in it
                    ]
                    os.kill(service, signal.SIGKILL)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    lost, it = read_offline(folder)
    assert curve([lost, it], "train/loss") == losses(range(1, 21))
    assert (it.exit_code, it.preempted) == (255, False)


def test_rows_that_a_resume_superseded_do_not_count_as_sent(tmp_path):
    for attempt, kept in [(1, 0), (2, 40), (3, 60)]:
        SyncState(tmp_path).record_start("id", attempt, kept)
    valid = SyncState(tmp_path).valid_records
    assert [valid(SyncPosition(1, 30)), valid(SyncPosition(1, 47))] == [30, 40]
    assert [valid(SyncPosition(2, 47)), valid(SyncPosition(2, 65)), valid(SyncPosition(3, 65))] == [
        47,
        60,
        65,
    ]


def test_outages_at_the_start_and_in_the_middle_are_made_up(
    folder, server, unchecked, monkeypatch, caplog
):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    server.outage = 500
    with traincore.Run(folder, plugins=["wandb"]) as run:
        for step in run.train(range(1, 31)):
            run.log({"loss": 1 / step})
            if step == 10:
                wait_until(lambda: "sink 'wandb' failed" in caplog.text)
                monkeypatch.setenv("WANDB_INIT_TIMEOUT", "90")
                server.outage = None
                wait_until(lambda: server.runs and len(server.run.rows) >= 9)
                server.outage = 500
            if step == 20:
                wait_until(lambda: "retrying request" in caplog.text)
                server.outage = None
    assert server.run.curve("train/loss") == losses(range(1, 31))
    assert server.run.exit_code == 0
    assert caplog.text.count("Training goes on") == caplog.text.count("retrying request") == 1


def test_an_outage_at_the_end_keeps_the_deadline_and_the_next_start_makes_it_up(
    folder, server, unchecked, tmp_path, caplog
):
    plugins = {"checkpoint": {}, "wandb": {}}
    with traincore.Run(folder, plugins=plugins, close_timeout=1) as run:
        for step in run.train(range(1, 21)):
            run.log({"loss": 1 / step})
            if step == 10:
                wait_until(lambda: server.runs and len(server.run.rows) >= 9)
                server.outage = "hang"
    assert "did not answer in time" in caplog.text
    wait_until(lambda: not processes_in(tmp_path), timeout=5)
    assert len(server.run.rows) < 20

    server.outage = None
    with traincore.Run(folder, plugins=plugins, strict=True) as run:
        train(run, 20)
    assert server.run.curve("train/loss") == losses(range(1, 21))
    assert server.run.exit_code == 0


def test_a_failed_run_is_marked_and_uploads_its_best_checkpoint(folder, server, unchecked):
    checkpoint = {"monitor": "val/loss", "keep_last": 1, "background": False}
    plugins = {"checkpoint": checkpoint, "wandb": {"artifact": "best"}}
    best = {}

    def fail_in_the_end():
        with traincore.Run(folder, plugins=plugins, strict=True) as run:
            for epoch in run.epochs(4):
                train(run, 2)
                for _ in run.evaluate([0]):
                    run.log({"loss": epoch, "table": traincore.Table([[epoch]], columns=["x"])})
                if epoch == 1:
                    (path,) = (folder / "checkpoints").glob("[!.]*/")
                    best.update({file.name: file.read_bytes() for file in path.iterdir()})
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail_in_the_end()
    assert (server.run.exit_code, server.run.preempted) == (1, False)
    assert server.run.summary["traincore_status"] == traincore.read_run(folder).status == "failed"
    (model,) = [artifact for artifact in server.run.artifacts if artifact["type"] == "model"]
    assert "best" in model["aliases"]
    assert (model["metadata"]["step"], model["metadata"]["metrics"]["val/loss"]) == (2, 0)
    assert model["files"] == best
    assert len(server.run.curve("val/table")) == 4
    assert not list((folder / "wandb").glob("artifacts/*"))


def test_the_best_is_uploaded_whichever_attempt_saved_it(folder, unchecked):
    def train_to(epochs, **wandb):
        plugins = {"checkpoint": {"monitor": "val/loss", "keep_last": 9}, **wandb}
        with traincore.Run(folder, plugins=plugins, strict=True) as run:
            for epoch in run.epochs(epochs):
                train(run, 1)
                for _ in run.evaluate([0]):
                    run.log({"loss": [5, 6, 7, 1, 8, 9][epoch]})
        return [each["metadata"]["step"] for it in read_offline(folder) for each in it.artifacts]

    assert train_to(2, wandb={}) == []
    assert train_to(3, wandb={"artifact": "best"}) == [1]
    train_to(5)  # step 4 becomes the best while the sink is off
    assert train_to(6, wandb={"artifact": "best"}) == [1, 4]


def test_offline_attempts_sync_into_one_run_with_an_artifact_that_rotation_deleted(
    folder, use, unchecked
):
    plugins = {"checkpoint": {"keep_last": 1}, "wandb": {"artifact": "last", "project": "p"}}
    manifests = []
    for max_steps in (5, 10):
        with traincore.Run(folder, plugins=plugins, max_steps=max_steps, strict=True) as run:
            train(run, 10)
        manifests.append((run.outcome.checkpoint.path / "manifest.json").read_bytes())
    assert len(list((folder / "checkpoints").glob("[!.]*/"))) == 1

    with WandbStandin() as server:
        use(server)
        command = [sys.executable, "-m", "wandb", "sync", folder / "wandb"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=60)
    assert (server.run.project, server.run.name) == ("p", "digits")
    assert server.run.curve("train/loss") == losses(range(1, 11))
    assert [artifact["files"]["manifest.json"] for artifact in server.run.artifacts] == manifests


def test_a_run_that_the_user_opened_is_adopted_and_left_open(folder):
    script = """
import sys, traincore, wandb
mine = wandb.init(dir=sys.argv[1], id="mine", config={"lr": 1})
for until in (3, 5):
    plugins = ["checkpoint", "wandb"]
    hparams = {"lr": 2, "depth": 3}
    with traincore.Run(sys.argv[1], plugins=plugins, hparams=hparams, max_steps=until) as run:
        for step in run.train(range(1, 10)):
            run.log({"loss": 1 / step})
mine.log({"afterwards": 1})
mine.finish(7)
"""
    folder.mkdir()
    child = run_child(run_script, script, folder)
    assert child.code == 0, child.output
    (it,) = read_offline(folder)
    assert (it.id, it.config, it.exit_code) == ("mine", {"lr": 1, "depth": 3}, 7)
    assert it.curve("train/loss") == losses(range(1, 6))
    assert it.rows[-1]["afterwards"] == 1


def test_a_path_object_in_sys_path_is_no_obstacle(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [tmp_path, *sys.path])
    with traincore.Run(folder, plugins=["wandb"], strict=True) as run:
        train(run, 3)
    assert delivered(folder) == len(traincore.history(folder)) >= 3


def test_no_key_is_a_config_error_that_names_the_ways_out(folder, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(traincore.ConfigError, match=r"WANDB_API_KEY.*wandb login.*offline"):
        traincore.Run(folder, plugins=["wandb"])
    assert not folder.exists()

    host = server.url.removeprefix("http://")
    Path(os.environ["NETRC"]).write_text(f"machine {host} login user password {API_KEY}")
    traincore.Run(folder, plugins=["wandb"])
    assert server.bodies == []


@pytest.mark.parametrize(
    ("options", "key", "complaint"),
    [({"tags": ["x" * 65]}, API_KEY, "between 1 and 64"), ({}, "short-key-0123", "40")],
    ids=["tag", "key"],
)
def test_what_wandb_would_refuse_is_a_config_error(
    folder, server, monkeypatch, options, key, complaint
):
    monkeypatch.setenv("WANDB_API_KEY", key)
    with pytest.raises(traincore.ConfigError, match=complaint) as raised:
        traincore.Run(folder, plugins={"wandb": options})
    assert key not in str(raised.value)


def test_installed_but_not_named_it_is_not_imported(folder):
    script = """
import sys, traincore
with traincore.Run(sys.argv[1]):
    pass
assert not {"wandb", "traincore_wandb", "slack_sdk", "traincore_slack"} & set(sys.modules)
"""
    child = run_child(run_script, script, folder)
    assert child.code == 0, child.output


def test_it_follows_a_rewind_and_a_fork_is_another_run(folder, unchecked):
    def start(path):
        plugins = {"checkpoint": {"every_steps": 2}, "wandb": {}}
        with traincore.Run(path, plugins=plugins, strict=True) as run:
            train(run, 6)

    start(folder)
    traincore.report(folder, {"score": 0.5}, step=2, name="bench")
    traincore.rewind(folder, 4, skip_batches=1)
    fork = traincore.fork(folder, folder.with_name("fork"), 4)
    start(folder)
    start(folder.with_name("fork"))
    ours, forks = read_offline(folder), read_offline(folder.with_name("fork"))
    assert curve(ours, "train/loss") == [*losses(range(1, 7)), (5, 1 / 6)]
    assert curve(forks, "train/loss") == [*losses(range(1, 5)), (5, 1 / 6)]
    assert curve(ours, "bench/score") == curve(forks, "bench/score") == [(2, 0.5)]
    assert forks[0].id == fork.id != ours[0].id == ours[1].id
