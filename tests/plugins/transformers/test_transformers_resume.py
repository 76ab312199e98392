"""Killed anywhere and started again, the Trainer ends as the stock Trainer's unbroken run does."""

import signal
from contextlib import ExitStack

import pytest

import traincore
from support.training import timeless
from support.transformers_processes import run_job, start_job

# An epoch has 5 steps. Unless a job says otherwise, it saves and evaluates at every third step, and
# logs at every fourth, so that checkpoints hold part of a running loss.
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
MID_EPOCH, LAST_STEP = ("on_step_end", 8), ("on_step_end", 5)
IN_EVALUATION = ("on_prediction_step", 12)


def result(child):
    assert child.code == 0, child.output
    assert "traincore:" not in child.output
    return child.result


def resume_checks(folder):
    return [attempt.get("resume_check") for attempt in traincore.read_run(folder).attempts]


def assert_exact(tmp_path, kills, job, function="train"):
    """Returns the folder of the run that was killed."""
    stock = run_job(function, tmp_path / "stock", stock=True, **job).result
    assert result(run_job(function, tmp_path / "unbroken", **job)) == stock
    folder = tmp_path / "killed"
    for kill in kills:
        child = run_job(function, folder, at=kill, **job)
        assert child.code == -signal.SIGKILL, child.output
        assert "traincore:" not in child.output
    for _ in ("the resume", "a finished run trains no more"):
        assert result(run_job(function, folder, **job)) == stock
        assert timeless(folder) == timeless(tmp_path / "unbroken")
    return folder


@pytest.mark.parametrize("workers", [0, 2])
def test_kills_in_an_epoch_at_its_last_step_and_in_an_evaluation(workers, tmp_path):
    job = {"dataloader_num_workers": workers}
    folder = assert_exact(tmp_path, [LAST_STEP, MID_EPOCH, IN_EVALUATION], job)
    assert resume_checks(folder)[1:4] == ["verified"] * 3


@pytest.mark.parametrize(
    ("job", "kills"),
    [
        pytest.param(BY_EPOCH, [MID_EPOCH, ("on_prediction_step", 15)], id="by epoch"),
        pytest.param(
            BY_EPOCH | {"logging_strategy": "epoch", "load_best_model_at_end": True},
            [MID_EPOCH],
            id="logging by epoch",
        ),
        pytest.param(
            {"eval_strategy": "epoch", "save_steps": 5, "eval_on_start": True},
            [("on_prediction_step", 5), ("on_step_end", 12)],
            id="saved at an epoch's last step",
        ),
        pytest.param(
            BY_EPOCH | {"logging_strategy": "epoch", "num_train_epochs": 2.5},
            [MID_EPOCH],
            id="ends in an epoch",
        ),
        pytest.param(
            {"stream": True, "max_steps": 13, "save_steps": 5},
            [("on_step_end", 7), ("on_step_end", 12)],
            id="no length",
        ),
        pytest.param(
            {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
            [MID_EPOCH],
            id="persistent workers",
        ),
        pytest.param(
            {"flag": ("on_step_end", 3, "should_epoch_stop")},
            [("on_step_end", 5)],
            id="an epoch cut by a callback",
        ),
        pytest.param(
            {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
            [IN_EVALUATION],
            id="plateau",
        ),
        pytest.param({"model": "lora", "load_best_model_at_end": True}, [MID_EPOCH], id="PEFT"),
        pytest.param({"model": "t5", "predict_with_generate": True}, [MID_EPOCH], id="Seq2Seq"),
    ],
)
def test_other_settings(job, kills, tmp_path):
    assert_exact(tmp_path, kills, job)


def test_the_mixin_keeps_a_subclasses_loss_logs_and_metrics(tmp_path):
    job = {"metric_for_best_model": "gain", "load_best_model_at_end": True}
    folder = assert_exact(tmp_path, [MID_EPOCH], job, "train_subclass")
    assert {"train/perplexity", "val/gain"} <= set(traincore.load(folder).metrics)


def test_early_stopping_keeps_its_count_and_stays_stopped(tmp_path):
    job = {"patience": 2, "load_best_model_at_end": True, "learning_rate": 0.5, "save_steps": 1}
    job |= {"eval_steps": 1, "metric_for_best_model": "loss"}
    last = run_job("train", tmp_path / "probe", stock=True, **job).result["logs"][-1]["step"]
    assert 2 < last < 15
    folder = assert_exact(tmp_path, [("on_step_end", last)], job)
    assert (traincore.read_run(folder).status, traincore.load(folder).step) == ("stopped", last)


def test_sigterm_max_steps_and_a_callbacks_stop_each_save_their_step(tmp_path):
    job = BY_EPOCH | {"logging_strategy": "epoch"}
    stock = run_job("train", tmp_path / "stock", stock=True, **job).result
    result(run_job("train", tmp_path / "unbroken", **job))
    folder = tmp_path / "broken"
    for step, stop, status in [
        (2, {"at": ("on_step_end", 2, signal.SIGTERM)}, "interrupted"),
        (5, {"at": ("on_prediction_step", 5, signal.SIGTERM)}, "interrupted"),
        (7, {"traincore": {"max_steps": 7}}, "completed"),
        (9, {"at": ("on_step_end", 9, "should_training_stop")}, "stopped"),
        (10, {"traincore": {"max_steps": 10}}, "completed"),
    ]:
        child = run_job("train", folder, **job, **stop)
        assert child.code == (128 + signal.SIGTERM) * (status == "interrupted"), child.output
        assert (traincore.load(folder).step, traincore.read_run(folder).status) == (step, status)
    assert result(run_job("train", folder, **job)) == stock
    assert timeless(folder) == timeless(tmp_path / "unbroken")


def test_a_finished_run_trains_on_when_it_is_asked_for_more_steps(tmp_path):
    job = {"lr_scheduler_type": "constant", "eval_strategy": "no"}
    stock = run_job("train", tmp_path / "stock", stock=True, max_steps=12, **job).result
    result(run_job("train", tmp_path / "run", max_steps=5, **job))
    longer = run_job("train", tmp_path / "run", max_steps=12, **job)
    assert longer.result["weights"] == stock["weights"], longer.output
    assert run_job("train", tmp_path / "run", max_steps=14, **job).code == 0
    assert (traincore.load(tmp_path / "run").step, traincore.read_run(tmp_path / "run").status) == (
        14,
        "completed",
    )


def test_the_same_trainer_goes_on_after_ctrl_c(tmp_path):
    stock = run_job("train", tmp_path / "stock", stock=True).result
    assert result(run_job("train_twice", tmp_path / "run")) == (7, stock["weights"])


def test_a_resume_that_differs_says_so(tmp_path):
    run_job("train", tmp_path, at=MID_EPOCH)
    assert "traincore:" in run_job("train", tmp_path, data_seed=1).output
    assert resume_checks(tmp_path)[-1] == "differs"


def test_two_ranks(tmp_path):
    def run(name, attempt=0, **job):
        place, job = tmp_path / f"{name}-{attempt}", job | {"load_best_model_at_end": True}
        with ExitStack() as stack:
            children = [
                stack.enter_context(start_job("train_on_rank", tmp_path / name, rank, place, **job))
                for rank in range(2)
            ]
            return [child.wait() for child in children]

    stock = [child.result for child in run("stock", stock=True)]
    assert list(map(result, run("unbroken"))) == stock
    assert -signal.SIGKILL in [child.code for child in run("killed", at=("on_step_end", 5))]
    assert list(map(result, run("killed", attempt=1))) == stock
    assert timeless(tmp_path / "killed") == timeless(tmp_path / "unbroken")
    assert resume_checks(tmp_path / "killed")[-1] == "verified"
