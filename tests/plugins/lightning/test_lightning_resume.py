"""A killed `fit` ends with the weights of the stock Trainer's unbroken run.

An epoch has 7 batches, and a checkpoint is saved every 2 steps.
"""

import signal

import pytest

import traincore
from support.ranks import results

EVERYWHERE = [("batch", 4), ("batch", 7), ("validation", 14), ("epoch end", 14), ("batch", 18)]
MID_EPOCH = [("batch", 4), ("batch", 12)]
WORKERS = {"num_workers": 2}
STOPS_EARLY = [("EarlyStopping", {"monitor": "rising", "patience": 3})]
CASES = {
    "per-step scheduler": ({}, EVERYWHERE),
    "workers and a per-epoch scheduler": ({"loader": WORKERS, "schedule": "epoch"}, EVERYWHERE[1:]),
    "persistent workers": ({"loader": WORKERS | {"persistent_workers": True}}, EVERYWHERE[::2]),
    "persistent workers and no sanity check": (
        {"loader": WORKERS | {"persistent_workers": True}, "trainer": {"num_sanity_val_steps": 0}},
        [("batch", 12)],
    ),
    "validation inside the epoch, and a plateau": (
        {"trainer": {"val_check_interval": 3}, "schedule": "rising"},
        [("validation", 3), ("validation", 6), ("epoch end", 14), ("batch", 17)],
    ),
    "a plateau of the epoch's total": ({"schedule": "size"}, EVERYWHERE),
    "accumulation with a short last group": (
        {"trainer": {"accumulate_grad_batches": 3, "val_check_interval": 2}},
        [("batch", 7), ("batch", 14), ("validation", 20)],
    ),
    "a schedule of accumulation": (
        {"callbacks": [("GradientAccumulationScheduler", {"scheduling": {1: 2}})]},
        [("batch", 13)],
    ),
    "limited batches, with estimated_stepping_batches": (
        {"trainer": {"limit_train_batches": 5}, "schedule": "one cycle"},
        [("batch", 4), ("validation", 10), ("batch", 14)],
    ),
    "max_steps": ({"trainer": {"max_epochs": None, "max_steps": 17}}, [*MID_EPOCH, ("end", 17)]),
    "manual optimization": ({"manual": True, "trainer": {"max_steps": 27}}, EVERYWHERE),
    "early stopping": (
        {"callbacks": STOPS_EARLY, "trainer": {"max_epochs": 9}},
        [("batch", 18), ("end", 0)],
    ),
    "early stopping inside an epoch": (
        {"callbacks": STOPS_EARLY, "trainer": {"val_check_interval": 3}},
        [("batch", 12), ("end", 0)],
    ),
    "averaged weights": ({"callbacks": [("EMAWeightAveraging", {})]}, [*MID_EPOCH, ("end", 0)]),
    "hooks that draw and change weights": ({"draws_in_hooks": True}, [*EVERYWHERE, ("end", 0)]),
    "loaders made anew": ({"trainer": {"reload_dataloaders_every_n_epochs": 2}}, EVERYWHERE),
    "a stream": ({"data": "stream"}, EVERYWHERE),
    "a cycled second loader": ({"data": "max_size_cycle"}, MID_EPOCH),
    "a second loader that ends early": ({"data": "max_size"}, MID_EPOCH),
}


def finished(child):
    assert (child.code, child.output) == (0, ""), child.output
    return child.result


def history_of(folder):
    return [(it.step, it.epoch, it.phase, it.values) for it in traincore.history(folder)]


def checks_of(folder):
    return [attempt.get("resume_check") for attempt in traincore.read_run(folder).attempts]


def assert_same_end(ours, stock):
    assert (ours.weights, ours.position) == (stock.weights, stock.position)
    assert ours.metrics == stock.metrics


@pytest.mark.parametrize("case", CASES)
def test_a_killed_fit_ends_as_the_stock_trainer_does(case, jobs, tmp_path):
    job, kills = CASES[case]
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    assert_same_end(finished(jobs.run("fit", tmp_path / "unbroken", job)), stock)
    for place in kills:
        child = jobs.run("fit", tmp_path / "killed", job | {"signal_at": place})
        assert (child.code, child.output) == (-signal.SIGKILL, ""), child.output
    assert_same_end(finished(jobs.run("fit", tmp_path / "killed", job)), stock)
    assert history_of(tmp_path / "killed") == history_of(tmp_path / "unbroken")
    checks = checks_of(tmp_path / "killed")
    assert "verified" in checks
    assert "differs" not in checks


def test_two_ranks_end_as_the_stock_trainer_does(jobs, tmp_path):
    job = {"trainer": {"accumulate_grad_batches": 3, "max_epochs": 4}, "schedule": "loss"}
    job["traincore"] = {"plugins": {"checkpoint": {"every_steps": 5}}}
    stock = results(jobs.run_ranks(2, "fit_on_rank", tmp_path / "stock", job, True))
    results(jobs.run_ranks(2, "fit_on_rank", tmp_path / "unbroken", job))
    for place in [("batch", 8), ("validation", 12)]:
        first, _ = jobs.run_ranks(2, "fit_on_rank", tmp_path / "killed", job | {"signal_at": place})
        assert first.code == -signal.SIGKILL, first.output
    stopped = job | {"signal_at": ("batch", 13), "signal": signal.SIGTERM}
    children = jobs.run_ranks(2, "fit_on_rank", tmp_path / "killed", stopped)
    assert [child.code for child in children] == [143, 143]
    children = jobs.run_ranks(2, "fit_on_rank", tmp_path / "killed", job)
    for child, expected in zip(children, stock, strict=True):
        assert_same_end(finished(child), expected)
    assert history_of(tmp_path / "killed") == history_of(tmp_path / "unbroken")
    assert "verified" in checks_of(tmp_path / "killed")


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"max_epochs": 1}, {"max_epochs": 3}),
        ({"max_steps": 5}, {"max_steps": 17}),
        ({"max_steps": 7}, {"max_steps": 17}),
    ],
)
def test_a_finished_run_trains_no_more_until_it_is_asked_for_more(first, later, jobs, tmp_path):
    folder, job = tmp_path / "run", {"schedule": "epoch", "draws_in_hooks": True}
    result = finished(jobs.run("fit", folder, job | {"trainer": first}))
    history = history_of(folder)
    again = finished(jobs.run("fit", folder, job | {"trainer": first}))
    assert_same_end(again, result)
    assert (again.losses, history_of(folder)) == ([], history)
    assert traincore.read_run(folder).status == "completed"

    job |= {"trainer": later}
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    assert_same_end(finished(jobs.run("fit", folder, job)), stock)
    finished(jobs.run("fit", tmp_path / "unbroken", job))
    assert history_of(folder) == history_of(tmp_path / "unbroken")


@pytest.mark.parametrize(("place", "step"), [(("batch", 3), 3), (("validation", 7), 7)])
def test_sigterm_saves_at_the_next_boundary(place, step, jobs, tmp_path):
    job = {"traincore": {"plugins": {"checkpoint": {"every_epochs": None}}}}
    child = jobs.run("fit", tmp_path, job | {"signal_at": place, "signal": signal.SIGTERM})
    assert (child.code, child.output) == (143, "")
    assert (traincore.load(tmp_path).step, traincore.read_run(tmp_path).status) == (
        step,
        "interrupted",
    )
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    assert_same_end(finished(jobs.run("fit", tmp_path, job)), stock)


def test_the_runs_own_max_steps_stops_the_fit_where_it_can_go_on(jobs, tmp_path):
    for _ in range(2):
        limited = jobs.run(
            "fit", tmp_path, {"traincore": {"plugins": ["checkpoint"], "max_steps": 9}}
        )
        assert finished(limited).position[1] == 9
    stock = finished(jobs.run("fit", tmp_path / "stock", {}, True))
    assert_same_end(finished(jobs.run("fit", tmp_path, {})), stock)


@pytest.mark.parametrize("schedule", ["step", "one cycle"])
def test_a_changed_learning_rate_is_named(schedule, jobs, tmp_path):
    jobs.run("fit", tmp_path, {"schedule": schedule, "signal_at": ("batch", 3)})
    child = jobs.run("fit", tmp_path, {"schedule": schedule, "lr": 0.01})
    assert child.code == 0, child.output
    assert 'on_change="apply"' in child.output


def test_a_changed_learning_rate_is_applied_if_asked(jobs, tmp_path):
    jobs.run("fit", tmp_path, {"signal_at": ("batch", 3)})
    job = {"lr": 0.01, "traincore": {"plugins": ["checkpoint"], "on_change": "apply"}}
    assert jobs.run("fit", tmp_path, job).code == 0
    [group] = traincore.load(tmp_path).state["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(0.01 * 0.9**21)


def test_the_redone_steps_are_checked(jobs, tmp_path):
    for name, trainer, verdict in [
        ("a", {}, "verified"),
        ("b", {"gradient_clip_val": 0.1}, "differs"),
    ]:
        jobs.run("fit", tmp_path / name, {"signal_at": ("batch", 12)})
        child = jobs.run("fit", tmp_path / name, {"trainer": trainer})
        assert checks_of(tmp_path / name)[-1] == verdict
        assert ("Step 11" in child.output) == (verdict == "differs")


def test_a_batch_that_is_read_ahead_and_cannot_be_stored_leaves_the_epochs_ends(jobs, tmp_path):
    job = {"data": "pairs"}
    child = jobs.run("fit", tmp_path, job | {"signal_at": ("batch", 12)})
    assert child.output.count("saved only at the end of an epoch") == 1
    assert traincore.load(tmp_path).step == 7
    stock = finished(jobs.run("fit", tmp_path / "stock", job, True))
    assert_same_end(jobs.run("fit", tmp_path, job).result, stock)
