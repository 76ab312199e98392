"""A save that goes wrong costs nothing that was saved, and a resume trusts nothing unverified."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import traincore
from support import victims
from support.processes import run_child
from support.training import CrashError, Job, Parts, crash_at, files_in, plain, timeless, train
from traincore import CheckpointError, DamagedCheckpointError, Run, StateError
from traincore_checkpoint import _reading, _tensor_file

JOB = Job(epochs=1)


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def crashed(folder, job=JOB, step=6):
    with pytest.raises(CrashError):
        train(folder, job, crash_at("batch", step))
    return sorted(folder.glob("checkpoints/*"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 4
    file.write_bytes(data)


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "failed"])
def test_a_commit_broken_at_each_filesystem_operation_leaves_a_whole_checkpoint(kill, tmp_path):
    job = Job(epochs=1, plugins={"checkpoint": {"every_steps": 1, "keep_last": 1}})
    expected, struck = plain(job), set()
    train(tmp_path / "unbroken", job)
    for nth in itertools.count(1):
        folder = tmp_path / str(nth)
        child = run_child(victims.break_filesystem_operation, folder, job, nth, kill)
        if child.result == "unreached":
            break
        struck.add(child.output.split()[2])
        if kill:
            assert child.code == -signal.SIGKILL
        elif child.result != "survived":  # clearing away a deleted checkpoint may fail
            assert "Error: " in child.output
            assert f"{folder}/" in child.output.splitlines()[-1]
            assert "No space left" in child.output.splitlines()[-1]
        assert [_reading.verify(path) for path in folder.glob("checkpoints/[!.]*")]
        assert train(folder, job) == expected
        assert timeless(folder) == timeless(tmp_path / "unbroken")
        assert names(folder) == names(tmp_path / "unbroken")
    assert {"open", "write", "fsync", "os.mkdir", "os.rename", "os.remove", "os.rmdir"} <= struck


def test_nothing_is_written_outside_the_runs_folder(tmp_path):
    child = run_child(victims.list_writes, tmp_path, JOB)
    assert len(child.result) > 20
    assert [path for path in child.result if not path.startswith(str(tmp_path))] == []


def test_a_failed_write_stops_the_run_at_the_next_boundary(tmp_path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def trap(place, run):
        if place == "batch" and run.step == 3:
            run.checkpoints()
            monkeypatch.setattr(_tensor_file, "write_file", read_only)
        assert run.step <= 4

    with pytest.raises(CheckpointError, match=r"step-00000003.*Read-only"):
        train(tmp_path, JOB, trap)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]
    assert traincore.read_run(tmp_path).status == "failed"


def test_training_goes_on_during_a_save_which_holds_one_step_and_none_is_skipped(
    tmp_path, monkeypatch
):
    state, write, moved_on = (
        {"a": torch.zeros(400_000), "b": torch.zeros(3)},
        os.write,
        threading.Event(),
    )

    def write_late(*arguments):
        assert moved_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(os, "write", write_late)
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 9}}
    with Run(tmp_path, state={"d": state}, plugins=plugins) as run:
        for _ in run.train(range(4)):
            for tensor in state.values():
                tensor += 1
            if run.step == 2:
                assert not list(tmp_path.glob("checkpoints/[!.]*"))
                moved_on.set()
    loaded = [traincore.load(checkpoint.path).state["d"] for checkpoint in run.checkpoints()]
    assert [torch.cat([*d.values()]).unique().tolist() for d in loaded] == [[1], [2], [3], [4]]


def test_a_filesystem_that_refuses_direct_writes(tmp_path, monkeypatch):
    write, refusals = os.write, []

    def no_direct(descriptor, data):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            refusals.append(descriptor)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", no_direct)
    state = {"a": torch.rand(400_001)}
    with Run(tmp_path, state={"d": state}, plugins=["checkpoint"]) as run:
        list(run.train([0]))
    assert torch.equal(traincore.load(tmp_path).state["d"]["a"], state["a"])
    assert len(refusals) <= 1


def test_saving_by_the_clock(tmp_path, monkeypatch):
    real, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        for _ in run.train(range(7)):
            skipped[0] += 250
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [3, 6, 7]


def test_any_save_restarts_the_clock_and_a_cancelled_one_does_not(tmp_path, monkeypatch):
    real, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    with Run(tmp_path, plugins={"checkpoint": {"every_steps": 7, "keep_last": 9}}) as run:
        for _ in run.train(range(11)):
            skipped[0] += 250
            if run.step == 2:
                run.request_checkpoint()
            elif run.step == 5:
                run.cancel_checkpoint()
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [2, 6, 7, 10, 11]


def test_a_step_left_by_break_does_not_end_the_schedule(tmp_path):
    with Run(tmp_path, plugins={"checkpoint": {"every_steps": 2, "every_epochs": None}}) as run:
        for _ in run.epochs(2):
            for _ in run.train(range(3)):
                if run.step == 2:
                    break
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [4, 5]


def test_a_half_written_folder_with_the_highest_step_is_ignored_and_cleared(tmp_path):
    half = shutil.copytree(crashed(tmp_path)[-1], tmp_path / "checkpoints/.step-00009999.partial")
    (half / "model.safetensors").unlink()
    assert train(tmp_path, JOB) == plain(JOB)
    assert not half.exists()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("manifest.json", flip_a_bit),
        ("optimizer.safetensors", lambda file: os.truncate(file, 100)),
        ("traincore.internal.safetensors", os.unlink),
        ("manifest.json", os.unlink),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_an_older_one_used(file, damage, tmp_path, caplog):
    folder = tmp_path / "run"
    newest = crashed(folder)[-1]
    damage(newest / file)
    assert train(folder, JOB) == plain(JOB)
    assert f"{newest / file} is damaged" in caplog.text
    assert traincore.read_run(folder).attempts[1]["resumed_from"].endswith("step-00000004")
    assert (folder / "damaged-checkpoints" / newest.name / "scheduler.safetensors").exists()
    train(tmp_path / "unbroken", JOB)
    assert timeless(folder) == timeless(tmp_path / "unbroken")


def test_with_all_damaged_the_run_refuses_every_time_and_nothing_moves(tmp_path):
    for checkpoint in crashed(tmp_path):
        flip_a_bit(checkpoint / "totals.safetensors")
    before, parts = files_in(tmp_path), Parts(JOB)
    for _ in range(2):
        with pytest.raises(
            DamagedCheckpointError, match=r"(?s)Every checkpoint.*totals\.safetensors"
        ):
            train(tmp_path, JOB, parts=parts)
    assert files_in(tmp_path) == before
    assert parts.result()[:2] == Parts(JOB).result()[:2]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest = crashed(tmp_path)[-1] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 9'))
    before = files_in(tmp_path)
    with pytest.raises(CheckpointError, match=r"format version 9.*Upgrade") as refusal:
        train(tmp_path, JOB)
    assert not isinstance(refusal.value, DamagedCheckpointError)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: s["model"].__setitem__(3, nn.Linear(8, 2)),
            r"3.weight has shape \(2, 8\), but \(1, 8\)",
        ),
        (lambda s: s["model"].append(nn.Linear(1, 1)), "model: 4.weight is missing"),
        (lambda s: s["model"].pop(3), "model: 3.bias is only in the checkpoint"),
        (lambda s: s.update(ema={}), "ema is missing from the checkpoint"),
        (lambda s: s.pop("totals"), "totals is in the checkpoint, but not in state"),
        (lambda s: s.update(optimizer=torch.optim.AdamW([torch.ones(1)])), "optimizer: ValueError"),
    ],
)
def test_state_that_does_not_fit_is_named_and_nothing_changes(change, message, tmp_path):
    crashed(tmp_path)
    before, state = files_in(tmp_path), Parts(JOB).state()
    change(state)
    with pytest.raises(StateError, match=message), Run(tmp_path, state=state):
        pass
    assert files_in(tmp_path) == before


def test_changed_hparams_are_listed(tmp_path, caplog):
    crashed(tmp_path, replace(JOB, options={"hparams": {"o": {"lr": 1}, "same": (1,), "gone": 0}}))
    train(tmp_path, replace(JOB, options={"hparams": {"o": {"lr": 2}, "same": (1,)}}))
    assert caplog.messages[0].splitlines()[1:] == ["  o.lr: 1 -> 2", "  gone: 0 -> not set"]


def test_starting_from_another_runs_checkpoint_never_changes_it(tmp_path):
    source = crashed(tmp_path / "source")[0]
    before = files_in(tmp_path / "source")
    job = replace(JOB, options={"resume": source}, epochs=2)
    crashed(tmp_path / "new", job, step=9)
    assert train(tmp_path / "new", job) == plain(job)
    attempts = traincore.read_run(tmp_path / "new").attempts
    assert [a["resumed_from"] for a in attempts] == [
        str(source),
        f"{tmp_path}/new/checkpoints/step-00000008",
    ]
    assert timeless(tmp_path / "new")[0][:2] == (1, 4)
    assert traincore.read_run(tmp_path / "new").id != traincore.read_run(tmp_path / "source").id
    assert files_in(tmp_path / "source") == before
