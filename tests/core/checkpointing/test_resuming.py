"""The way back to a checkpoint's position, and loaders beyond the ordinary one."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import traincore
from support.recording import hook_log, rows
from support.training import Augmented, CrashError, Job, Parts, crash_at, plain, train
from traincore import Run


def stopping_at(folder, step, state=None, plugins=()):
    """A run that dies just after the checkpoint of a step, as a kill would leave it."""
    random.seed(0)
    torch.manual_seed(0)
    run = Run(folder, state=state, plugins=[{"checkpoint": {"every_steps": 1}}, *plugins])

    @run.on("step_start")
    def die():
        if run.step - 1 == step:
            raise InterruptedError

    return run


def resumed_and_unbroken(folder, script, step, make_state=dict):
    def attempt(name, step):
        with stopping_at(folder / name, step, state := make_state()) as run:
            script(run, **state)
        return rows(folder / name), state

    with pytest.raises(InterruptedError):
        attempt("resumed", step)
    return attempt("resumed", None), attempt("unbroken", None)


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


class Cursor:
    """Goes on from pass to pass, and keeps its own position."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at
            if self.at % 4 == 0:
                return

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def looping_over(make_loader, wrap=lambda loader: loader):
    def script(run):
        np.random.seed(0)
        loader = make_loader()
        for _ in run.epochs(3):
            for batch in run.train(wrap(loader)):
                first = batch[0] if isinstance(batch, list) else batch
                run.log({"x": torch.as_tensor(first).sum(), "dropout": torch.rand(())})

    return script


def shuffled(**options):
    return DataLoader(Augmented(8), batch_size=2, shuffle=True, **options)


@pytest.mark.parametrize("step", [1, 4, 6])
@pytest.mark.parametrize(
    "script",
    [
        looping_over(Cursor),
        looping_over(
            lambda: DataLoader(Augmented(4), batch_size=None, shuffle=True, num_workers=2)
        ),
        looping_over(
            lambda: DataLoader(Augmented(8), 2, sampler=WeightedRandomSampler(range(1, 9), 8))
        ),
        looping_over(
            lambda: DataLoader(
                Augmented(8),
                batch_sampler=BatchSampler(
                    torch.utils.data.RandomSampler(range(8), generator=torch.Generator()), 2, True
                ),
            )
        ),
        looping_over(lambda: shuffled(num_workers=2), lambda loader: (batch for batch in loader)),
        looping_over(
            lambda: shuffled(generator=torch.Generator()), lambda x: tqdm(x, disable=None)
        ),
        looping_over(lambda: StatefulDataLoader(Augmented(8), 2, shuffle=True)),
        looping_over(list, lambda _: (random.random() for _ in range(4))),
    ],
    ids=[
        "state_dict",
        "unbatched",
        "weighted",
        "batch sampler",
        "wrapped",
        "tqdm",
        "torchdata",
        "generator",
    ],
)
def test_other_loaders_resume_exactly_and_silently(script, step, tmp_path, caplog):
    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step)
    assert resumed == unbroken
    assert not caplog.messages


SEEDS = itertools.count()


def with_private_generator():
    loader = shuffled()
    loader.dataset.transform = [np.random.default_rng()]
    return loader


def peeked():
    next(iter(loader := shuffled(num_workers=1, persistent_workers=True)))
    return loader


class Drifting:
    """Keeps a count of its passes that nothing saves."""

    passes = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(range(4), self.passes).tolist())


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (looping_over(with_private_generator), "loader.dataset.transform[0] is a generator"),
        (looping_over(lambda: shuffled(num_workers=2, in_order=False)), "in_order=False"),
        (looping_over(peeked), "not started by traincore"),
        (
            looping_over(
                lambda: DataLoader(
                    random_split(range(40), [8, 32], torch.Generator().manual_seed(next(SEEDS)))[0],
                    2,
                )
            ),
            "split differently",
        ),
        (looping_over(Drifting), "other batches than before"),
        (looping_over(lambda: DataLoader(range(4), sampler=Drifting())), "other batches than"),
        (looping_over(itertools.count, lambda it: itertools.islice(it, 4)), "is an iterator"),
        (looping_over(list, lambda _: (torch.rand(()) for _ in range(4))), "draw in turn"),
        (
            looping_over(lambda: shuffled(generator=torch.Generator()), lambda x: (b for b in x)),
            "where traincore cannot see it",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_where_exactness_cannot_be_promised_it_is_said_once(script, reason, tmp_path, caplog):
    resumed_and_unbroken(tmp_path, script, 6)
    assert sum("may not be exact" in m and reason in m for m in caplog.messages) == 1


def test_a_persistent_loader_can_still_be_iterated_directly(tmp_path):
    def passes(loop):
        torch.manual_seed(0)
        loader = shuffled(num_workers=2, persistent_workers=True)
        return [x.tolist() for each in (loop, iter, loop) for x, _ in each(loader)], torch.rand(())

    with Run(tmp_path, plugins=["checkpoint"]) as run:
        assert passes(run.train) == passes(iter)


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


def test_running_a_notebooks_cell_again_with_the_same_objects(tmp_path):
    job = Job(workers=2, persistent=True, plugins=["checkpoint"])
    parts = Parts(job)
    with pytest.raises(CrashError):
        train(tmp_path, job, crash_at("batch", 10), parts)
    assert train(tmp_path, job, parts=parts) == plain(job)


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


@pytest.mark.parametrize("is_used", [False, True])
def test_a_persistent_loader_outside_the_run_matters_only_if_it_is_used(is_used, tmp_path, caplog):
    outside = peeked()

    def script(run):
        for _ in run.epochs(2):
            list(run.train("ab"))
            list(outside if is_used else ())

    resumed_and_unbroken(tmp_path, script, 1)
    assert ("where traincore cannot see it" in caplog.text) == is_used
