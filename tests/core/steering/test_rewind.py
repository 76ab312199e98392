import itertools
import json
import shutil
from dataclasses import replace

import pytest
import torch

import traincore
from support import tensorboard_reader
from support.processes import run_child
from support.ranks import results, run_ranks
from support.steering import (
    command,
    count,
    crash_at,
    killed_at_operation,
    report_at,
    reported,
    rewind_and_skip,
    steered_ranks,
    steps_of,
)
from support.training import Job, Parts, files_in, plain, timeless, timeless_csv, train
from traincore import ConfigError, DamagedCheckpointError
from traincore.testing._memory_store import MemoryStore

KEEPING = {"csv": {}, "checkpoint": {"every_steps": 2, "keep_last": 99}}


def without(skipped, total=20):
    return [batch for batch in range(total) if batch not in skipped]


def logged(folder, **options):
    history = traincore.history(folder, **options)
    return [(each.step, each.values["batch"]) for each in history if each.phase == "train"]


def test_a_rewind_goes_on_exactly_and_deletes_nothing(tmp_path, caplog):
    job = Job(plugins=KEEPING | {"tensorboard": {}})
    train(tmp_path, job)
    rows, csv, later = timeless(tmp_path), timeless_csv(tmp_path), steps_of(tmp_path)[5:]
    result = command("rewind", tmp_path, "--to-step", 8)
    assert "from step-00000008.\nMoved aside 7 later checkpoint(s), up to step 21." in result.stdout
    assert "attempt=1" in result.stdout
    assert steps_of(tmp_path) == [2, 4, 6, 7, 8]
    aside = sorted(tmp_path.glob("checkpoints-before-rewind-0002/*"))
    assert [traincore.load(each).step for each in aside] == later
    kept = [row for row in rows if row[1] <= 8]
    assert timeless(tmp_path) == kept
    assert timeless_csv(tmp_path) == [
        row[:-1] for row in csv[: len(kept) + 1]
    ]  # less a late column
    assert tensorboard_reader.read_scalars(tmp_path)["train/loss"][-1][0] == 8
    assert len(traincore.history(tmp_path, attempt=1)) == len(rows)
    run = traincore.read_run(tmp_path)
    assert (run.status, run.rewinds[0]["step"], traincore.status(tmp_path).step) == (
        "stopped",
        8,
        8,
    )
    assert traincore.attempts(tmp_path)[0].lost_steps == 13

    assert train(tmp_path, job) == plain(job)
    assert (timeless(tmp_path), timeless_csv(tmp_path)) == (rows, csv)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("step", "skip"), [(2, 2), (2, 3), (4, 3), (5, 1), (4, 8), (5, 10), (18, 7), (20, 1)]
)
def test_a_skip_outlasts_a_crash_at_every_step(step, skip, tmp_path, caplog):
    count(tmp_path)
    traincore.rewind(tmp_path, step, skip_batches=skip)
    expected = without(range(step, step + skip))
    for at in range(step + 1, min(step + 5, len(expected) + 1)):
        with pytest.raises(ZeroDivisionError):
            count(tmp_path, on_step=crash_at(at))
    assert count(tmp_path) == count(tmp_path) == expected
    assert logged(tmp_path) == list(enumerate(expected, 1))
    assert not caplog.messages


def test_a_skip_is_the_plain_loop_that_leaves_those_batches_out(tmp_path, caplog):
    class Leaving:
        def __init__(self, loader):
            self.loader, self.fetched = loader, 0

        def __iter__(self):
            for batch in self.loader:
                self.fetched += 1
                if not 4 < self.fetched <= 9:
                    yield batch

    def parts_leaving_out(job):
        parts = Parts(job)
        parts.train = Leaving(parts.train)
        return parts

    job = Job(plugins=KEEPING)
    train(tmp_path / "run", job)
    traincore.rewind(tmp_path / "run", 4, skip_batches=5)
    for max_steps in (5, 6, None):
        result = train(tmp_path / "run", Job(plugins=KEEPING, options={"max_steps": max_steps}))
    assert result == train(tmp_path / "plain", Job(plugins=[]), parts=parts_leaving_out(job))
    assert not caplog.messages


def test_a_skip_holds_when_the_run_must_go_back_to_before_it(tmp_path):
    sizes = []
    count(tmp_path, 2, accumulate=2, every_steps=1)
    traincore.rewind(tmp_path, 4, skip_batches=2)
    for checkpoint in sorted(tmp_path.glob("checkpoints/*"))[1:]:
        shutil.rmtree(checkpoint)
    taken = count(tmp_path, 2, accumulate=2, on_step=lambda run: sizes.append(run.group_size))
    assert (taken, sizes) == (without([7, 8], 10), [2, 2, 1, 2, 2, 1])


def test_later_rewinds_keep_earlier_skips_and_a_restart_drops_them(tmp_path):
    count(tmp_path)
    for step, skip, skipped in [(2, 1, [2]), (8, 2, [2, 9, 10]), (8, 1, [2, 9]), (6, 0, [2])]:
        traincore.rewind(tmp_path, step, skip_batches=skip)
        assert count(tmp_path) == without(skipped)
    assert count(tmp_path, resume="restart") == without([])


@pytest.mark.parametrize("shape", ["steps", "steps with a loader", "own loop"])
def test_other_loops_skip_too(shape, tmp_path, caplog):
    def start(stop_at=None):
        taken = {"batches": []}
        with traincore.Run(
            tmp_path, state={"taken": taken}, plugins=KEEPING, max_steps=stop_at
        ) as run:
            if shape == "steps":
                for index in run.steps(9):
                    taken["batches"].append(index)
                return taken["batches"]
            batches = run.add_loader("data", range(3), cycle=True)
            held_out = run.add_loader("val", range(2))
            for _ in run.steps(5) if shape != "own loop" else ():
                taken["batches"].append(next(batches))
                with run.evaluation():
                    assert list(held_out) == [0, 1]
            while shape == "own loop" and run.step < 5:
                batch = next(batches)
                with run.train_step():
                    taken["batches"].append(batch)
        return taken["batches"]

    start()
    traincore.rewind(tmp_path, 2, skip_batches=5)
    start(stop_at=3)
    assert start() == ([0, 1, 7, 8] if shape == "steps" else [0, 1, 1, 2, 0])
    assert not caplog.messages


def test_a_loop_with_no_batches_to_skip_is_told(tmp_path, caplog):
    def start(folder, has_loader):
        with traincore.Run(folder, plugins=KEEPING) as run:
            if has_loader:
                run.add_loader("unused", range(3))
            while run.step < 4:
                with run.train_step():
                    pass

    start(tmp_path / "a", has_loader=False)
    with pytest.raises(ConfigError, match="none can be skipped"):
        traincore.rewind(tmp_path / "a", 2, skip_batches=1)
    start(tmp_path / "b", has_loader=True)
    traincore.rewind(tmp_path / "b", 2, skip_batches=1)
    start(tmp_path / "b", has_loader=True)
    assert ["no batch was skipped after step 2" in each for each in caplog.messages] == [True]


def test_reports_stay_for_the_steps_that_stay(tmp_path):
    count(tmp_path)
    for step in (3, 12, 6):
        report_at(tmp_path, step)
    traincore.rewind(tmp_path, 6)
    with pytest.raises(ConfigError, match="is at step 6"):
        report_at(tmp_path, 12)
    report_at(tmp_path, 1)
    assert [step for step, _ in reported(tmp_path)] == [3, 6, 1]
    count(tmp_path)
    assert [step for step, _ in reported(tmp_path)] == [3, 6, 1]
    assert [step for step, _ in reported(tmp_path, attempt=1)] == [3, 12, 6]


def test_a_live_run_or_a_step_with_no_whole_checkpoint_is_refused(tmp_path):
    def on_step(run):
        if run.step == 5:
            run.checkpoints()
            result = command("rewind", tmp_path, "--to-step", 2)
            assert (result.exit_code, "is live" in result.stderr) == (1, True)
            assert "steps: 2, 4." in result.stderr

    count(tmp_path, 1, on_step=on_step)
    (tmp_path / "checkpoints/step-00000002/taken.safetensors").write_bytes(b"")
    before = files_in(tmp_path)
    assert "at step 3. The steps are 2, 4, 5." in command("rewind", tmp_path, "--to-step", 3).stderr
    with pytest.raises(DamagedCheckpointError, match=r"(?s)step-00000002.*Choose another"):
        traincore.rewind(tmp_path, 2)
    with pytest.raises(ConfigError, match="skip_batches must be"):
        traincore.rewind(tmp_path, 4, skip_batches=-1)
    with pytest.raises(ConfigError, match="has no rewind_checkpoints"):
        traincore.rewind(tmp_path, 4, store=MemoryStore())
    assert files_in(tmp_path) == before


def test_only_a_rewound_run_has_the_format_that_the_first_release_refuses(tmp_path):
    def stored():
        return json.loads((tmp_path / "run.json").read_text())

    count(tmp_path, 1)
    assert (stored()["format_version"], {"rewinds", "parent"} & stored().keys()) == (1, set())
    traincore.rewind(tmp_path, 2)
    count(tmp_path, 1)
    assert (stored()["format_version"], stored()["features"]) == (2, ["rewinds"])
    for change, text in [
        ({"features": ["x"]}, "Upgrade"),
        ({"rewinds": [{"step": "2"}]}, "Restore"),
    ]:
        (tmp_path / "run.json").write_text(json.dumps((sound := stored()) | change))
        with pytest.raises(traincore.HistoryError, match=text):
            traincore.read_run(tmp_path)
        (tmp_path / "run.json").write_text(json.dumps(sound))


def test_a_kill_at_any_point_leaves_the_run_rewound_or_as_it_was(tmp_path):
    count(tmp_path / "run", 1)
    report_at(tmp_path / "run", 1)
    outcomes = set()
    for nth in itertools.count(1):
        folder = shutil.copytree(tmp_path / "run", tmp_path / str(nth))
        child = run_child(killed_at_operation, nth, rewind_and_skip, folder, 2, 1)
        is_rewound = bool(traincore.read_run(folder).rewinds)
        outcomes.add(is_rewound)
        assert count(folder, 2) == (expected := without([2] * is_rewound, 10))
        assert logged(folder) == list(enumerate(expected, 1))
        assert len(timeless_csv(folder)) == len(timeless(folder)) + 1
        assert len(reported(folder)) == 1
        assert len(list(folder.glob("checkpoints-before-*/*"))) == 2 * is_rewound
        if child.code == 0:
            break
        assert child.code == -9, child.output
    assert outcomes == {False, True}


def test_every_command_works_on_sharded_ranks(tmp_path):
    by_rank = results(run_ranks(2, steered_ranks, tmp_path))
    saved, outcome, stopped = by_rank[0]["asked"]
    assert outcome == "stopped"
    assert 2 <= saved <= stopped  # equal if the stop came at the end of that step's epoch
    for each in by_rank:
        assert each["rewound"] == each["plain"] != each["skipped"] == each["fork"]
    for name in ("run", "fork"):
        assert traincore.load(tmp_path / name).step == 12 - 3
        assert reported(tmp_path / name) == [(1, {"score": 1})]
    assert isinstance(
        traincore.load(tmp_path / "fork", step=4).state["model"]["0.bias"], torch.Tensor
    )


def test_status_and_attempts_follow_a_rewind_with_a_skip(tmp_path):
    totals = []
    count(tmp_path)
    traincore.rewind(tmp_path, 6, skip_batches=2)
    assert command("status", tmp_path).stdout.startswith("Stopped at step 6 of 20: rewound\n")
    assert traincore.status(tmp_path).newest_checkpoint.step == 6
    with pytest.raises(ZeroDivisionError):
        count(tmp_path, on_step=crash_at(8))
    totals.append(traincore.status(tmp_path).total_steps)
    count(tmp_path)
    status = traincore.status(tmp_path)
    assert (status.status, status.reason, status.step) == ("completed", None, 18)
    assert [*totals, status.total_steps] == [18, 18]
    spans = [(a.number, a.from_step, a.to_step, a.lost_steps) for a in traincore.attempts(tmp_path)]
    assert spans == [(1, 0, 20, 14), (3, 6, 7, 1), (4, 6, 18, 0)]


@pytest.mark.parametrize("frozen", ["share", "skip"])
def test_checkpoints_with_frozen_tensors_stay_whole(frozen, tmp_path, caplog):
    options = {"every_steps": 2, "keep_last": 3, "frozen": frozen}
    job = Job(epochs=2, average_from=1, plugins={"checkpoint": options})
    train(folder := tmp_path / "a", job)
    traincore.rewind(folder, 10)
    traincore.fork(folder, tmp_path / "b", 10)
    longer = replace(job, epochs=4)  # long enough to rotate away all that was there
    assert train(folder, longer) == plain(longer)
    aside = sorted(folder.glob("checkpoints-before-rewind-0002/*"))
    assert [traincore.load(each).step for each in aside] == [12, 14]
    shutil.rmtree(folder)
    assert command("checkpoints", "verify", tmp_path / "b").exit_code == 0
    assert train(tmp_path / "b", longer) == plain(longer)
    assert not caplog.messages
