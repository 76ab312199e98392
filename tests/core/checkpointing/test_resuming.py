"""The way back to a checkpoint's position."""

import random

import pytest
import torch

import traincore
from support.recording import hook_log, rows
from support.resuming import resumed_and_unbroken
from traincore import Run


@pytest.mark.parametrize("step", range(1, 8))
def test_several_passes_in_an_epoch_with_code_between(step, tmp_path):
    def script(run, counts):
        for _ in run.epochs(2):
            began_at = run.step
            for name in ("first", "second"):
                counts[name] = counts.get(name, 0) + 1
                offset = random.random()
                run.log({name: offset})
                for x in run.train([1, 2]):
                    run.log({"x": x + offset + began_at + random.random()})
                for _ in run.evaluate([1], name):
                    run.log({"x": random.random()})

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step, lambda: {"counts": {}})
    assert resumed == unbroken


@pytest.mark.parametrize("step", range(1, 6))
def test_passes_outside_epochs_in_the_users_own_loop(step, tmp_path):
    def script(run, rate):
        for _ in range(3):
            offset = random.random()
            for x in run.train([1, 2]):
                run.log({"x": x * rate["value"] + offset + random.random()})
            rate["value"] /= 2
            run.log({"rate": rate["value"]})

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step, lambda: {"rate": {"value": 1}})
    assert resumed == unbroken


@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("first_count", [2, 100])
def test_two_stages_of_which_the_first_may_end_with_break(step, first_count, tmp_path):
    def script(run, rate):
        for epoch in run.epochs(first_count):
            for _ in run.train("ab"):
                run.log({"first": rate["value"]})
            if epoch == 1 and first_count > 2:
                break
        rate["value"] /= 10
        for _ in run.epochs(4):
            for _ in run.train("ab"):
                run.log({"second": rate["value"]})

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step, lambda: {"rate": {"value": 1}})
    assert resumed == unbroken


def test_a_change_made_before_the_first_loop_stands(tmp_path):
    with Run(
        tmp_path, state={"d": {"lr": 1, "seen": 0}}, plugins=["checkpoint"], max_steps=1
    ) as run:
        [list(run.train("ab")) for _ in run.epochs(1)]
    with Run(tmp_path, state={"d": (d := {})}, plugins=["checkpoint"]) as run:
        assert (run.resumed, run.repeating, run.step, d["lr"]) == (True, True, 1, 1)
        for _ in run.evaluate("a"):
            d["seen"] += 1
            run.request_stop()
        d["lr"] = 2
        for _ in run.epochs(1):
            d["lr"] = 3
            assert [(x, dict(d), run.repeating) for x in run.train("ab")] == [
                ("b", {"lr": 2, "seen": 0}, False)
            ]


def test_a_script_that_only_evaluates_has_its_results_written(tmp_path):
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        list(run.train("ab"))
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        [run.log({"x": 1}) for _ in run.evaluate("a", "test")]
        assert run.metrics["test/x"] == 1
    assert rows(tmp_path) == [(2, 0, "test", {"x": 1})]


def test_a_modules_mode_is_as_it_was(tmp_path):
    def script(run, model):
        for _ in run.epochs(2):
            for _ in run.train("ab"):
                run.log({"training": model.training})
            model.eval()

    resumed, unbroken = resumed_and_unbroken(
        tmp_path, script, 3, lambda: {"model": torch.nn.Dropout()}
    )
    assert resumed[0] == unbroken[0]


class Counter:
    def __init__(self):
        self.epochs = 0

    @traincore.hookimpl
    def on_epoch_start(self):
        self.epochs += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def test_plugins_state_is_restored_and_they_may_come_and_go(tmp_path):
    def attempt(max_steps, *plugins):
        with Run(tmp_path, plugins=["checkpoint", *plugins], max_steps=max_steps) as run:
            [list(run.train("ab")) for _ in run.epochs(9)]
        return [plugin.epochs for plugin in plugins if isinstance(plugin, Counter)]

    assert attempt(3, Counter()) == [2]
    assert attempt(5, Counter(), hook_log([])) == [3]
    assert attempt(8) == []
    assert attempt(10, Counter()) == [1]


def test_state_added_after_entry(tmp_path):
    def script(run):
        totals = run.add_state("totals", {"epochs": 0})
        for _ in run.epochs(2):
            inner = run.state.get("inner") or run.add_state("inner", {"epochs": 0})
            totals["epochs"] += 1
            inner["epochs"] += 1
            for _ in run.train("ab"):
                run.log({"a": totals["epochs"], "b": inner["epochs"]})

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, 3)
    assert resumed == unbroken


@pytest.mark.parametrize("step", [3, 4, 5])
def test_the_top_of_the_users_own_first_epoch_does_not_outlast_the_resume(step, tmp_path, caplog):
    def script(run, rate):
        for epoch in range(3):
            rate.update(value=1 / (1 + epoch), epochs=rate.get("epochs", 0) + 1)
            for _ in run.train("ab"):
                run.log(rate)

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step, lambda: {"rate": {}})
    assert resumed == unbroken
    assert "changed in rate is taken for repeated code" in caplog.text


def test_a_script_that_never_comes_back_to_its_checkpoint_is_told(tmp_path, caplog):
    for epochs in (3, 2):
        with Run(tmp_path, plugins=["checkpoint"]) as run:
            [run.log({"x": 1}) for _ in run.epochs(epochs) for _ in run.train("a")]
    assert "before it came back to its checkpoint, at step 3" in caplog.text
    assert len(rows(tmp_path)) == 6


def test_steps_that_break_leaves_unsaved_are_told_of(tmp_path, caplog):
    with Run(tmp_path, plugins={"checkpoint": {"every_steps": 2}}) as run:
        for _ in run.train(range(9)):
            if run.step == 5:
                break
    assert "the last 1 step(s) are in no checkpoint" in caplog.text


def test_what_an_earlier_epoch_unfroze_stays_unfrozen(tmp_path):
    def script(run, model):
        for epoch in run.epochs(3):
            if epoch == 1:
                model.requires_grad_(True)
            for _ in run.train("ab"):
                run.log({"learning": model.weight.requires_grad})

    resumed, unbroken = resumed_and_unbroken(
        tmp_path, script, 5, lambda: {"model": torch.nn.Linear(1, 1).requires_grad_(False)}
    )
    assert resumed[0] == unbroken[0]


def test_code_that_trips_over_an_empty_resumed_pass_is_told_why(tmp_path):
    def script():
        with Run(tmp_path, plugins=["checkpoint"], max_steps=2) as run:
            return [1 / len(list(run.train("ab"))) for _ in run.epochs(1)]

    script()
    with pytest.raises(ZeroDivisionError, match="has just resumed"):
        script()


def test_a_learning_rate_that_is_a_tensor_is_restored_in_place(tmp_path):
    for value in (0.5, 0.25):
        optimizer = torch.optim.SGD([torch.ones(1)], lr=(rate := torch.tensor(value)))
        with Run(tmp_path, state={"optimizer": optimizer}, plugins=["checkpoint"]) as run:
            list(run.train("a"))
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.5


def test_a_scheduler_made_inside_the_run_does_not_reset_the_rate(tmp_path):
    def script(run, optimizer):
        scheduler = run.add_state("scheduler", torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 9))
        for _ in run.train(range(6)):
            run.log({name: optimizer.param_groups[0][name] for name in ("lr", "momentum")})
            optimizer.step()
            scheduler.step()

    def make_state():
        return {"optimizer": torch.optim.SGD([torch.ones(1)], momentum=0.9)}

    resumed, unbroken = resumed_and_unbroken(tmp_path, script, 3, make_state)
    assert resumed[0] == unbroken[0]
