"""With any option, `fit` equals a plain loop, however often it is stopped and started again."""

import signal
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from torchmetrics.classification import MulticlassAccuracy

import traincore
from support.fitting import SCHEDULERS, Fitting, bits
from support.training import CrashError, timeless

# fp16 skips its first steps, while the scale settles.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

ALL = ("model", "optimizer", "scheduler")
EVERYTHING = {
    "device": "cpu",
    "precision": "fp16",
    "accumulate": 2,
    "clip_norm": 0.1,
    "schedule_on": "val/loss",
    "average_decay": 0.8,
    "evaluate_every": 2,
}
JOBS = {
    "no options": Fitting(),
    "bf16": Fitting({"precision": "bf16"}),
    "fp16": Fitting({"precision": "fp16"}),
    "accumulate and clip": Fitting({"accumulate": 3, "clip_norm": 0.1}),
    "average": Fitting({"average_decay": 0.8}),
    "evaluate every": Fitting({"evaluate_every": 2}),
    "set_epoch, workers": Fitting(by_epoch=True, workers=1),
    **{f"schedule on {when}": Fitting({"schedule_on": when}) for when in SCHEDULERS},
    "all in state": Fitting({"schedule_on": "step"}, in_state=ALL),
    "scheduler not in state": Fitting({"schedule_on": "epoch"}, in_state=ALL[:2]),
    "scheduler built inside": Fitting({"schedule_on": "step"}, ALL[:2], scheduler_inside=True),
    "built inside, no state": Fitting({"schedule_on": "step"}, scheduler_inside=True),
    "everything": Fitting(EVERYTHING),
    "everything, in state": Fitting(EVERYTHING, in_state=ALL),
}
METRICS = {"accuracy": MulticlassAccuracy(3, average="micro")}


def saving(every_steps):
    """And at a stop and at the end, but not after each epoch: saves are most of a test's time."""
    return {"checkpoint": {"every_steps": every_steps, "every_epochs": None}}


@dataclass
class StopAt:
    """At the end of each of these steps, and of any epoch that they end."""

    steps: Container[int]

    @traincore.hookimpl
    def on_step_end(self, run):
        if run.step in self.steps:
            run.request_stop()

    on_epoch_end = on_step_end


@pytest.mark.parametrize("name", JOBS)
def test_unbroken_or_resumed_it_equals_the_plain_loop(name, tmp_path, caplog):
    job = JOBS[name]
    expected, log = job.plain()
    with job.run(tmp_path / "unbroken", saving(7)) as run:
        assert job.fit(run, metrics=METRICS) == expected
    summaries = [r for r in traincore.history(run.folder) if r.phase != "train"]
    assert [(r.step, r.phase, r.values["loss"], r.values["accuracy"]) for r in summaries] == [
        (step, phase, pytest.approx(loss), pytest.approx(accuracy))
        for step, phase, loss, accuracy in log
    ]

    per_epoch, attempts = run.step // job.epochs, 0
    steps = range(1, run.step + 1) if name == "everything" else (per_epoch + 1, 2 * per_epoch)
    while attempts == 0 or run.outcome != "completed":
        attempts += 1
        with job.run(tmp_path / "broken", saving(None) | {"stop": StopAt(steps)}) as run:
            result = job.fit(run, metrics=METRICS)
    assert attempts == 1 + len(steps) + sum(step % per_epoch == 0 for step in steps)
    assert result == expected
    assert timeless(tmp_path / "broken") == timeless(tmp_path / "unbroken")
    assert not caplog.messages


def test_each_option_changes_the_plain_loops_result():
    """Or the test above could not tell whether `fit` heeds it."""
    options = [{}, *({name: value} for name, value in EVERYTHING.items() if name != "device")]
    options += [{"precision": "bf16"}, {"schedule_on": "step"}, {"schedule_on": "epoch"}]
    results = [repr(Fitting(each).plain()[0]) for each in options]
    assert len(set(results)) == len(options)


@pytest.mark.parametrize("event", ["batch_end", "evaluation_start", "evaluation_end", "epoch_end"])
@pytest.mark.parametrize("how", ["crash", "signal"])
def test_a_crash_or_a_signal_in_any_part_of_an_epoch_loses_nothing(how, event, tmp_path):
    job = Fitting({"schedule_on": "val/loss", "average_decay": 0.8, "accumulate": 2})
    with suppress(CrashError, SystemExit), job.run(tmp_path) as run:
        run.on("step_end")(lambda: run.epoch == 1 and run.request_checkpoint())

        @run.on(event)
        def die():
            if run.epoch == 1 and not run.stopping:
                if how == "crash":
                    raise CrashError
                signal.raise_signal(signal.SIGTERM)

        job.fit(run)
    assert run.outcome == {"crash": "failed", "signal": "interrupted"}[how]
    with job.run(tmp_path, saving(None)) as run:
        result = job.fit(run)
    assert run.resumed
    assert result == job.plain()[0]


def test_the_scalers_state_is_saved(tmp_path):
    job = Fitting({"precision": "fp16"})
    with job.run(tmp_path) as run:
        job.fit(run, loss_fn=lambda model, batch: 100 * model(batch[0]).float().square().mean())
    scale = run.state["scaler"].get_scale()
    assert scale < torch.amp.GradScaler("cpu").get_scale()
    with job.run(tmp_path) as run:
        job.fit(run)
    assert run.state["scaler"].get_scale() == scale


def test_a_finished_run_goes_on_with_more_epochs(tmp_path):
    job = Fitting(EVERYTHING)
    for epochs in (1, 1, 3):
        with job.run(tmp_path) as run:
            result = job.fit(run, epochs=epochs)
    assert result == job.plain()[0]


def test_a_rate_that_the_user_sets_after_a_resume_stays(tmp_path):
    job = Fitting({"schedule_on": "epoch"}, in_state=("model", "optimizer"))
    with job.run(tmp_path, max_steps=2) as run:
        job.fit(run)
    with job.run(tmp_path) as run:
        job.optimizer.param_groups[0]["lr"] = 0.8
        job.fit(run)
    assert job.optimizer.param_groups[0]["lr"] == 0.8 / 2**3


def test_two_stages_in_one_run_resume_exactly(tmp_path):
    job = Fitting({"schedule_on": "step"}, scheduler_inside=True)

    def both_stages(run):
        job.fit(run, epochs=1, load_best=True)
        job.optimizer = torch.optim.SGD(job.model[-1].parameters(), lr=0.1)
        job.fit(run, epochs=2)
        return bits(job.model)

    plugins = {"checkpoint": {"every_steps": 5, "monitor": "val/loss"}}
    with job.run(tmp_path / "unbroken", plugins) as run:
        expected = both_stages(run)
    assert set(run.state) == {"model", "optimizer", "scheduler", "optimizer_2", "scheduler_2"}
    for steps in (3, 5, 7, None):
        with job.run(tmp_path / "broken", plugins, max_steps=steps) as run:
            if steps in (3, 5):  # no evaluation is saved yet, so there is no best
                job.fit(run, epochs=1)
            else:
                result = both_stages(run)
    assert result == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_that_moves_to_its_device_after_it_is_restored_resumes_exactly(tmp_path, device):
    job = Fitting(EVERYTHING | {"device": device}, in_state=ALL)
    with job.run(tmp_path / "unbroken") as run:
        expected = job.fit(run, metrics=METRICS)
    for steps in (4, None):
        with job.run(tmp_path / "broken", max_steps=steps) as run:
            result = job.fit(run, metrics=METRICS)
    assert result == expected
