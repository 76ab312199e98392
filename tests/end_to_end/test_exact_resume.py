"""A run that is ended anywhere and started again equals a plain loop that never stopped."""

import random
import signal
from dataclasses import replace

import pytest

import traincore
from support import victims
from support.processes import run_child
from support.resuming import broken_with_frozen_objects
from support.training import (
    BATCH_SIZE,
    BATCHES,
    SAMPLES,
    CrashError,
    Job,
    Parts,
    crash_at,
    plain,
    plain_unbroken_and_broken,
    timeless,
    timeless_csv,
    train,
)

JOBS = {
    "no workers": Job(),
    "workers": Job(workers=2),
    "persistent workers": Job(workers=2, persistent=True),
    "own generator": Job(generator="own"),
    "own generator, persistent": Job(generator="own", workers=2, persistent=True),
    "shared generator, workers": Job(generator="shared", workers=2),
    "anew": Job(anew=True),
    "anew, persistent": Job(anew=True, workers=2, persistent=True),
    "anew, shared generator": Job(anew=True, generator="shared"),
    "anew, seeded by epoch": Job(anew=True, generator="by epoch"),
    "anew, constant seed": Job(anew=True, generator="constant"),
    "accumulation": Job(accumulate=3),
    "accumulation, persistent": Job(accumulate=2, workers=2, persistent=True),
    "baseline, persistent": Job(baseline=True, workers=2, persistent=True, generator="own"),
    "evaluation in steps, persistent": Job(evaluate_every=3, workers=2, persistent=True),
    "stream, workers": Job(stream=True, workers=2),
    "passes left early, persistent": Job(break_at=2, workers=2, persistent=True, epochs=4),
}
LOGGED = {"csv": {}, "checkpoint": {"every_steps": 3}}


@pytest.mark.parametrize("name", JOBS)
def test_resuming_at_every_boundary_gives_the_plain_loops_weights(name, tmp_path):
    # In a small process, since a loader's workers are forked about a hundred times.
    child = run_child(plain_unbroken_and_broken, tmp_path, job := JOBS[name])
    assert (child.code, child.output) == (0, "")
    expected, unbroken, broken = child.result
    assert unbroken == broken == expected
    assert len(traincore.read_run(tmp_path / "broken").attempts) > 3 * job.epochs
    assert timeless(tmp_path / "broken") == timeless(tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["own generator, persistent", "anew, shared generator"])
@pytest.mark.parametrize("step", [4, 8, 11, 15])
def test_one_resume_after_several_unbroken_passes(name, step, tmp_path, caplog):
    job = JOBS[name]
    with pytest.raises(CrashError):
        train(tmp_path, job, crash_at("batch", step))
    assert train(tmp_path, job) == plain(job)
    assert not caplog.messages


def test_spawned_workers_resume_exactly(tmp_path):
    job = Job(workers=1, persistent=True, spawn=True, epochs=1)
    with pytest.raises(CrashError):
        train(tmp_path, job, crash_at("batch", 4))
    assert train(tmp_path, job) == plain(replace(job, spawn=False))


@pytest.mark.parametrize("job", [Job(), Job(workers=2, persistent=True, accumulate=2)])
def test_sigkill_at_each_kind_of_place_in_turn(job, tmp_path):
    job = replace(job, plugins=LOGGED, baseline=True)
    steps = -(-BATCHES // job.accumulate)
    folder = tmp_path / "killed"
    kills = [
        ("batch", 2),
        ("after training", steps),
        ("entered", 0),
        ("top", 0),
        ("evaluation", steps),
        ("after scheduler", steps),
        ("batch", steps + 3),
        ("evaluation", 0),
        ("after loops", 0),
    ]
    for place, step in kills:
        child = run_child(victims.signal_at, folder, job, place, step, signal.SIGKILL)
        assert child.code == -signal.SIGKILL, child.output
        assert traincore.read_run(folder).status == "killed"
    assert train(folder, job) == plain(job)
    train(tmp_path / "unbroken", job)
    assert timeless_csv(folder) == timeless_csv(tmp_path / "unbroken")
    assert [path.name for path in folder.glob("*.csv")] == ["metrics.csv"]


def test_sigkill_at_random_moments(tmp_path):
    job = Job(epochs=12, plugins={"csv": {}, "checkpoint": {"every_steps": 1, "keep_last": 1}})
    moments, folder = random.Random(0), tmp_path / "killed"
    for _ in range(12):
        child = run_child(victims.kill_after, folder, job, moments.uniform(0.02, 0.4))
        assert child.code in (0, -signal.SIGKILL), child.output
    assert train(folder, job) == plain(job)
    train(tmp_path / "unbroken", job)
    assert timeless_csv(folder) == timeless_csv(tmp_path / "unbroken")


def test_a_late_resume_loads_only_the_remaining_samples_of_the_same_order(tmp_path):
    job = Job(epochs=1)
    unbroken = Parts(job)
    train(tmp_path / "unbroken", job, parts=unbroken)
    with pytest.raises(CrashError):
        train(tmp_path / "run", job, crash_at("batch", 6))
    batches, resumed = [], Parts(job)
    train(
        tmp_path / "run", job, lambda at, run: at == "batch" and batches.append(run.batch), resumed
    )
    assert batches == [5, 6]
    assert resumed.data[SAMPLES].loaded == unbroken.data[SAMPLES].loaded[5 * BATCH_SIZE :]


def test_a_finished_run_trains_no_more_but_goes_on_when_asked(tmp_path):
    job = Job(epochs=2, plugins={"checkpoint": {"every_epochs": 5}})
    train(tmp_path, job)
    first, places = timeless(tmp_path), []
    assert train(tmp_path, job, lambda place, run: places.append(place)) == plain(job)
    assert places == ["entered", "after loops"]
    assert timeless(tmp_path) == first
    longer = replace(job, epochs=3)
    assert train(tmp_path, longer) == plain(longer)


@pytest.mark.parametrize("limit", [3, BATCHES, BATCHES + 2])
def test_max_steps_runs_no_step_twice_and_can_be_raised(limit, tmp_path):
    job = Job(plugins=["checkpoint"], options={"max_steps": limit})
    result = train(tmp_path / "run", job)
    first, places = timeless(tmp_path / "run"), []
    assert train(tmp_path / "run", job, lambda place, run: places.append(place)) == result
    assert "batch" not in places
    assert timeless(tmp_path / "run") == first
    assert traincore.read_run(tmp_path / "run").status == "completed"
    assert train(tmp_path / "run", Job()) == plain(Job())
    train(tmp_path / "unbroken", Job())
    assert timeless(tmp_path / "run") == timeless(tmp_path / "unbroken")


def test_an_exception_never_saves_the_half_applied_step(tmp_path):
    with pytest.raises(CrashError):
        train(tmp_path, Job(), crash_at("batch", 5))
    assert max(path.name for path in tmp_path.glob("checkpoints/*")) == "step-00000004"
    assert traincore.history(tmp_path)[-1].step == 4
    assert traincore.read_run(tmp_path).status == "failed"


@pytest.mark.parametrize(
    "name", ["own generator, persistent", "anew, shared generator", "anew, constant seed"]
)
def test_freezing_the_garbage_collector_changes_nothing(name, tmp_path):
    child = run_child(broken_with_frozen_objects, tmp_path, JOBS[name])
    assert (child.code, child.output) == (0, "")
    assert child.result[0] == child.result[1]
