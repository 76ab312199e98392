import math
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import traincore
from support import training
from support.training import CrashError, Job, crash_at, timeless
from traincore_early_stopping import EarlyStopping

NAN, INF = math.nan, math.inf
PLATEAU = [5, 4, 4, 6, 4.5, 4, 4, 4, 3, 3]


def fit(folder, scores, *, save=True, crash_in=None, baseline=None, **options):
    """An epoch of two steps and one evaluation for each score."""
    # Only a run's last checkpoint is read, and saves are most of these tests' time.
    saving = {"checkpoint": {"every_epochs": None}}
    plugins = {"early-stopping": options} | (saving if save else {})
    with traincore.Run(folder, plugins=plugins) as run:
        if baseline is not None:
            evaluate(run, baseline)
        for epoch in run.epochs(len(scores)):
            for _ in run.train(range(2)):
                if run.step == crash_in:
                    raise CrashError
                if run.step + 1 == crash_in:
                    run.request_checkpoint()
                run.log({"loss": scores[epoch]})
            evaluate(run, scores[epoch])
            if run.step + 1 == crash_in:
                run.request_checkpoint()
    return run


def train_epochs(run, step):
    for _ in run.epochs(9):
        for _ in run.train([0]):
            step()


def evaluate(run, score, name="val"):
    for _ in run.evaluate([0], name):
        run.log({"loss": score})


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        (PLATEAU, {}, 5),
        (PLATEAU, {"patience": 1}, 3),
        (PLATEAU, {"patience": 6}, 8),
        (PLATEAU, {"patience": 7}, None),
        (PLATEAU, {"monitor": "epoch/loss"}, 5),
        (PLATEAU, {"mode": "max"}, 7),
        ([3, 4, 4, 2, 4, 4, 1, 4], {}, None),
        ([4, 3.5, 3, 3, 3], {"min_delta": 1, "patience": 2}, 3),
        ([4, 3.5, 2.75, 2.5, 2, 2], {"min_delta": 1, "patience": 2}, 5),
        ([1, 1.5, 2.25, 2.5, 3, 3], {"min_delta": 1, "patience": 2, "mode": "max"}, 5),
        ([NAN, 2, 1, NAN, NAN, 0], {"patience": 2}, 5),
        ([NAN, INF, 1], {"patience": 2}, 2),
    ],
)
def test_it_stops_at_the_nth_miss_in_a_row(tmp_path, scores, options, epochs):
    run = fit(tmp_path, scores, save=False, **options)
    expected = ("stopped", 2 * epochs) if epochs else ("completed", 2 * len(scores))
    assert (run.outcome, run.step) == expected


def test_the_reason_names_the_best(tmp_path):
    run = fit(tmp_path, PLATEAU, mode="max", min_delta=0.5)
    reason = "val/loss did not improve on 6 (step 8) by more than 0.5 in 3 evaluations"
    assert run.outcome.reason == traincore.read_run(tmp_path).attempts[0]["reason"] == reason


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=3, max_size=7), st.integers(1, 3), st.integers(1, 14))
def test_the_count_survives_a_resume_anywhere(tmp_path_factory, scores, patience, crash_in):
    folder = tmp_path_factory.mktemp("run")
    with suppress(CrashError):
        fit(folder, scores, patience=patience, crash_in=crash_in, baseline=3)
    run = fit(folder, scores, patience=patience, baseline=3)
    seen = [3, *scores]
    stops = (n for n in range(len(seen)) if n - seen.index(min(seen[: n + 1])) >= patience)
    assert run.step == 2 * next(stops, len(scores))


def test_it_stays_stopped_with_more_epochs_and_says_how_to_go_on(tmp_path, caplog):
    first = fit(tmp_path, PLATEAU[:6])
    before = timeless(tmp_path)
    for _ in range(2):
        again = fit(tmp_path, PLATEAU)
        assert (again.outcome, again.step) == ("stopped", 10)
        assert again.outcome.reason == first.outcome.reason
    assert timeless(tmp_path) == before
    assert "change an option of 'early-stopping'" in caplog.text


@pytest.mark.parametrize(
    ("change", "epochs"),
    [
        ({"patience": 5}, 7),  # as if it had been 5 from the start
        ({"patience": 2}, 6),
        ({"min_delta": 2}, 9),
        ({"mode": "max"}, 9),
        ({"monitor": "epoch/loss"}, 10),
    ],
)
def test_a_changed_option_lets_it_go_on(tmp_path, change, epochs):
    assert fit(tmp_path, PLATEAU).step == 10
    assert fit(tmp_path, PLATEAU, **change).step == 2 * epochs


@pytest.mark.parametrize("evaluate_every", [None, 3])
def test_real_training_stops_at_the_same_weights_through_crashes(tmp_path, evaluate_every):
    stopping = {"early-stopping": {"min_delta": 0.1}}
    plugins = {"checkpoint": {"every_steps": 1}} | stopping
    job = Job(epochs=30, baseline=True, evaluate_every=evaluate_every, plugins=plugins)
    weights = training.train(tmp_path / "whole", replace(job, plugins=stopping))[0]
    last_step = traincore.read_run(tmp_path / "whole").attempts[0]["step"]
    assert 10 < last_step < 30 * training.BATCHES
    for place, step in [("batch", 5), ("after scheduler", 7), ("evaluation", last_step)]:
        with pytest.raises(CrashError):
            training.train(tmp_path / "broken", job, crash_at(place, step))
    for _ in range(2):
        assert training.train(tmp_path / "broken", job)[0] == weights
        assert traincore.read_run(tmp_path / "broken").status == "stopped"


def test_it_stays_stopped_with_passes_outside_run_epochs(tmp_path):
    for _ in range(2):
        with traincore.Run(tmp_path, plugins=["checkpoint", "early-stopping"]) as run:
            for score in PLATEAU:
                for _ in run.train(range(2)):
                    pass
                evaluate(run, score)
        assert (run.outcome, run.step) == ("stopped", 10)


def test_other_passes_and_a_second_look_at_the_same_weights_do_not_count(tmp_path):
    with traincore.Run(tmp_path, plugins={"early-stopping": {"patience": 2}}) as run:
        for epoch in run.epochs(2):
            list(run.train(range(2)))
            evaluate(run, epoch)
            evaluate(run, 9, "test")
        evaluate(run, 1)
    assert run.outcome == "completed"


def test_an_evaluation_without_the_metric_does_not_count(tmp_path):
    # After the change the count begins afresh, with an evaluation that lacks the metric.
    for options, last_epoch in [({"patience": 2}, 4), ({"patience": 2, "min_delta": 1}, 10)]:
        with traincore.Run(tmp_path, plugins={"checkpoint": {}, "early-stopping": options}) as run:
            for epoch in run.epochs(19):
                list(run.train([0]))
                for _ in run.evaluate([0]):
                    run.log({"other" if epoch % 2 else "loss": torch.ones(())})
        assert run.epoch == last_epoch


def test_an_epoch_without_the_metric_does_not_count_even_after_nan(tmp_path):
    with traincore.Run(tmp_path, plugins={"early-stopping": {"monitor": "epoch/score"}}) as run:
        for epoch in run.epochs(9):
            run.log({"other" if epoch % 2 else "score": NAN})
    assert run.epoch == 4


@pytest.mark.parametrize("logged_by_steps", [{}, {"loss": 1}])
def test_a_metric_that_an_epoch_end_hook_logs_is_refused(tmp_path, logged_by_steps):
    run = traincore.Run(tmp_path, plugins={"early-stopping": {"monitor": "epoch/score"}})
    run.on("epoch_end")(lambda: run.log({"score": 1}))
    with pytest.raises(traincore.ConfigError, match=r"'epoch/score', .* too late"), run:
        train_epochs(run, lambda: run.log(logged_by_steps))
    assert run.epoch == 0


@pytest.mark.parametrize("event", ["evaluation_finishing", "epoch_end"])
def test_a_hook_can_give_the_metric_through_an_evaluation(tmp_path, event):
    with traincore.Run(tmp_path, plugins=["early-stopping"]) as run:
        if event == "epoch_end":
            run.on(event)(lambda: evaluate(run, PLATEAU[run.epoch]))
            train_epochs(run, lambda: None)
        else:
            run.on(event)(lambda: run.log({"loss": PLATEAU[run.epoch]}))
            train_epochs(run, lambda: list(run.evaluate([0])))
    assert (run.outcome, run.epoch) == ("stopped", 4)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_first_releases_state_loads_and_is_saved_with_the_same_keys(tmp_path, mode, sign):
    state = {
        "measure": {"monitor": "val/loss", "mode": mode, "min_delta": 0.0},
        "tally": {"best": sign * 4.0, "best_step": 7, "misses": 2, "latest": (4, 10)},
        "stopped_with_patience": None,
    }
    plugin = EarlyStopping(mode=mode)
    with traincore.Run(tmp_path, plugins=[plugin]) as run:
        plugin.load_state_dict(state)
        assert plugin.state_dict() == state
        evaluate(run, 4)
    assert run.outcome.reason == "val/loss did not improve on 4 (step 7) in 3 evaluations"


def test_an_instance_starts_afresh_in_another_run(tmp_path):
    plugin = EarlyStopping(patience=1)
    for name in "ab":
        with traincore.Run(tmp_path / name, plugins=[plugin]) as run:
            for epoch in run.epochs(9):
                evaluate(run, PLATEAU[epoch])
        assert run.epoch == 2


def test_an_unknown_metric_is_named(tmp_path, caplog):
    with pytest.raises(traincore.ConfigError, match=r"'val/los', which .* among: val/loss\."):
        fit(tmp_path / "name", PLATEAU, monitor="val/los")
    assert traincore.read_run(tmp_path / "name").attempts[0]["step"] == 2
    fit(tmp_path / "phase", [1], monitor="valid/loss")
    assert "monitors 'valid/loss', which was not logged" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "loss"}, "such as 'val/loss'"),
        ({"monitor": "train/acc"}, "as in 'epoch/acc'"),
        ({"mode": "lowest"}, "'min' | 'max'"),
        ({"patience": 0}, "at least 1"),
        ({"min_delta": -1}, "at least 0"),
        ({"min_delta": INF}, "a finite number"),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(traincore.ConfigError) as error:
        traincore.Run(tmp_path, plugins={"early-stopping": options})
    assert message in str(error.value)
