"""The `wandb` sink with the real client: offline by its files, online against a stand-in."""

import json
import math
import os
import signal
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import traincore
from support.wandb_reader import curve, read_offline
from support.wandb_standin import API_KEY, WandbStandin, wandb_environment
from traincore_wandb import Wandb

SECRET = "hunter2-is-not-for-uploading"

# Trains to step 100, with a checkpoint at 40. With PAUSE, it waits in step 48 for a line of input.
SCRIPT = """
import os, random, signal, sys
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
        if step == 48 and os.environ.get("PAUSE"):
            print("paused", flush=True)
            input()
    changed = [name for name, now in untouched().items() if now != before.get(name)]
    assert not changed, changed
assert "wandb" not in sys.modules
print("the end")
"""


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Sets the client offline. Call it with a stand-in to go online."""

    def use(server=None):
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name, value in wandb_environment(tmp_path / "home", server).items():
            monkeypatch.setenv(name, value)

    monkeypatch.chdir(tmp_path)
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
def start(tmp_path, folder):
    (tmp_path / "train.py").write_text(SCRIPT)
    started = []

    def start(**variables):
        process = subprocess.Popen(
            [sys.executable, "train.py", folder, f"--password={SECRET}"],
            env={**os.environ, "TRAINCORE_PLUGINS": "wandb", "DB_PASSWORD": SECRET, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def processes_in(folder):
    """The live processes that this test started, by id: they work in its own folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder and int(process.name) != os.getpid():
                found[int(process.name)] = (process / "cmdline").read_text()
        except OSError:
            continue
    return found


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


def test_offline_kill_loses_no_step_and_the_trainer_is_left_alone(folder, start, tmp_path):
    first = start(PAUSE="1")
    wait_until(lambda: delivered(folder) == 47)
    first.kill()
    wait_until(lambda: not processes_in(tmp_path))
    kept = len(curve(read_offline(folder), "train/loss"))
    assert kept < 40  # the client had taken 47 rows, and they were still in its buffer

    second = start()
    output, errors = second.communicate()
    assert (errors, output, second.returncode) == ("", "the end\n", 0)
    attempts = read_offline(folder)
    assert [attempt.id for attempt in attempts] == [traincore.read_run(folder).id] * 2
    assert curve(attempts, "train/loss") == losses(range(1, 101))
    for file in filter(Path.is_file, (folder / "wandb").rglob("*")):
        assert SECRET.encode() not in file.read_bytes(), file


def test_online_kill_then_preemption_keep_one_run_and_every_step(folder, start, server, tmp_path):
    first = start(PAUSE="1")
    wait_until(lambda: server.runs and len(server.run.rows) == 47)
    first.kill()
    wait_until(lambda: not processes_in(tmp_path))

    second = start(PAUSE="1")
    assert second.stdout.readline() == "paused\n"
    wait_until(lambda: len(server.run.rows) >= 47 + 7)
    for pid in processes_in(tmp_path):  # as a scheduler does, to W&B's service too
        os.kill(pid, signal.SIGTERM)
    _, errors = second.communicate("\n")
    assert second.returncode == 143
    assert "wandb" not in errors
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


def test_a_torn_offline_file_counts_up_to_the_tear(folder, unchecked):
    plugins = {"checkpoint": {}, "wandb": {}}
    with traincore.Run(folder, plugins=plugins, max_steps=600, strict=True) as run:
        train(run, 700)
    (file,) = (folder / "wandb").glob("offline-run-*/*.wandb")
    os.truncate(file, file.stat().st_size // 2)
    (folder / "sinks" / "wandb" / "ledger.json").unlink()  # as if it had never closed
    assert 100 < len(curve(read_offline(folder), "train/loss")) < 400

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


def test_rows_that_a_resume_superseded_do_not_count_as_held(tmp_path):
    from traincore_wandb._marks import Ledger, Mark

    for attempt, kept in [(1, 0), (2, 40), (3, 60)]:
        Ledger(tmp_path).note_start("id", attempt, kept)
    valid = Ledger(tmp_path).still_valid
    assert [valid(Mark(1, 30)), valid(Mark(1, 47))] == [30, 40]
    assert [valid(Mark(2, 47)), valid(Mark(2, 65)), valid(Mark(3, 65))] == [47, 60, 65]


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
    pinned = folder / "sinks" / "wandb" / "best"
    best = {}

    def fail_in_the_end():
        with traincore.Run(folder, plugins=plugins, strict=True) as run:
            for epoch in run.epochs(4):
                train(run, 2)
                for _ in run.evaluate([0]):
                    run.log({"loss": epoch, "table": traincore.Table([[epoch]], columns=["x"])})
                if epoch == 1:
                    wait_until(pinned.exists)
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


def test_a_run_that_the_user_opened_is_adopted_and_left_open(folder, tmp_path):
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
    subprocess.run([sys.executable, "-c", script, folder], check=True, timeout=120)
    (it,) = read_offline(folder)
    assert (it.id, it.config, it.exit_code) == ("mine", {"lr": 1, "depth": 3}, 7)
    assert it.curve("train/loss") == losses(range(1, 6))
    assert it.rows[-1]["afterwards"] == 1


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
    subprocess.run([sys.executable, "-c", script, folder], check=True, timeout=120)
