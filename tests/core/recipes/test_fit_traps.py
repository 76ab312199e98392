"""What `fit` corrects or warns of: schedules in steps, the final weights, and frozen layers."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import traincore
from support.fitting import Fitting, bits, loss_fn


def of_transformers(name, **counts):
    def make(optimizer):
        import transformers

        return transformers.get_scheduler(name, optimizer, **counts)

    return make


def one_cycle(steps):
    return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)


def cyclic(rise):
    return lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=rise)


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


# The job has 3 epochs of 5 steps.
@pytest.mark.parametrize(
    ("make", "options", "part"),
    [
        (one_cycle(15), {}, "a schedule of 15 steps"),
        (one_cycle(3), {}, None),
        (one_cycle(6), {}, None),
        (one_cycle(15), {"schedule_on": "step"}, None),
        (one_cycle(15), {"accumulate": 5}, None),
        (one_cycle(15), {"dry_batches": 1}, "a schedule of 15 steps"),
        (one_cycle(15), {"epochs": 100}, "a schedule of 15 steps"),
        (cyclic(2000), {}, "a warm-up of 2000 steps"),
        (cyclic(2), {}, None),
        (cosine(15), {}, "a schedule of 15 steps"),
        (cosine(100), {}, None),
        (of_transformers("linear", num_warmup_steps=2, num_training_steps=15), {}, "15 steps"),
        (of_transformers("linear", num_warmup_steps=1, num_training_steps=3), {}, None),
        (of_transformers("constant_with_warmup", num_warmup_steps=9), {}, "a warm-up of 9 steps"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 1), {}, None),
    ],
)
def test_a_schedule_in_steps_that_is_stepped_by_epoch_is_named(
    tmp_path, caplog, make, options, part
):
    job = Fitting()
    with job.run(tmp_path, max_steps=15 if "epochs" in options else None) as run:
        job.fit(run, scheduler=make(job.optimizer), **options)
    assert [part in each and 'schedule_on="step"' in each for each in caplog.messages] == (
        [True] if part else []
    )


def history(folder):
    return [(each.step, each.phase, dict(each.values)) for each in traincore.history(folder)]


def evaluated_steps(folder):
    return [step for step, phase, _ in history(folder) if phase == "val"]


@pytest.mark.parametrize(
    ("every", "max_steps", "steps"),
    [(4, None, [4, 8, 12, 15]), (4, 7, [4, 7]), (5, None, [5, 10, 15]), (99, None, [15])],
)
def test_the_final_weights_are_evaluated_once(tmp_path, caplog, every, max_steps, steps):
    job = Fitting({"evaluate_every": every})
    for _ in range(2):  # the second start finds the run finished
        with job.run(tmp_path, max_steps=max_steps) as run:
            job.fit(run)
        assert evaluated_steps(tmp_path) == steps
    assert not caplog.messages


@pytest.mark.parametrize(("epochs", "max_steps"), [(1, None), (3, 7)])
def test_the_last_evaluation_leaves_no_trace_in_a_run_that_goes_on(tmp_path, epochs, max_steps):
    job = Fitting({"evaluate_every": 2, "schedule_on": "val/loss"})
    with job.run(tmp_path / "parts", max_steps=max_steps) as run:
        job.fit(run, epochs=epochs)
    outcomes = []
    for folder in (tmp_path / "parts", tmp_path / "whole"):
        with job.run(folder) as run:
            result = job.fit(run)
        outcomes.append((result, history(folder)))  # the journal is whole once the run has closed
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(("mode", "best_step"), [("max", 15), ("min", 4)])
def test_load_best_counts_the_last_evaluation(tmp_path, caplog, mode, best_step):
    job, weights = Fitting({"evaluate_every": 4, "load_best": True}), {}

    def scored_by_step(model, batch):
        if not model.training:
            weights[run.step] = bits(model)
        return loss_fn(model, batch) | {"score": run.step}

    with job.run(tmp_path, {"checkpoint": {"monitor": "val/score", "mode": mode}}) as run:
        job.fit(run, loss_fn=scored_by_step)
    assert bits(job.model) == weights[best_step]
    told = ["better val/score than the best checkpoint, of step 12" in m for m in caplog.messages]
    assert told == ([True] if best_step == 15 else [])


def modes_in_training(job, run, **changes):
    """Each distinct list of the layers that a training step saw in evaluation mode."""
    seen = set()

    def watched(model, batch):
        if torch.is_grad_enabled():
            seen.add(tuple(name for name, each in job.model.named_modules() if not each.training))
        return loss_fn(model, batch)

    job.fit(run, loss_fn=watched, **changes)
    return seen


@pytest.mark.parametrize("kill", [None, 3, 6])
@pytest.mark.parametrize("evaluate_every", [None, 2])
def test_a_frozen_batch_norm_stays_frozen(tmp_path, kill, evaluate_every):
    job = Fitting({"evaluate_every": evaluate_every})
    for step in (kill, None):
        plugins = {"checkpoint": {"every_steps": 1}}
        with contextlib.suppress(InterruptedError), job.run(tmp_path, plugins) as run:

            @run.on("step_start")
            def die(step=step):
                if run.step == step:
                    raise InterruptedError

            run.on("epoch_end")(lambda: job.model.eval())  # as a hook that draws samples does
            job.model[1].eval()
            assert modes_in_training(job, run) <= {("1",)}
    assert (run.step, job.model[1].num_batches_tracked) == (15, 0)


def test_a_hook_can_freeze_a_batch_norm(tmp_path):
    job = Fitting()
    with job.run(tmp_path) as run:
        run.on("epoch_start")(lambda: job.model[1].train(run.epoch != 1))
        job.fit(run)
    assert job.model[1].num_batches_tracked == 10


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls, *layers):
        return cls(*layers).eval()


@pytest.mark.parametrize(
    ("arrange", "frozen"),
    [
        (lambda layers: nn.Sequential(*layers).eval(), ()),
        (lambda layers: nn.Sequential(Pretrained.from_pretrained(*layers[:3]), layers[3]), ()),
        (lambda layers: nn.Sequential(*layers[:3]).eval().append(layers[3]), ()),
        (lambda layers: nn.DataParallel(nn.Sequential(*layers).eval()), ()),
        (
            lambda layers: nn.Sequential(nn.Sequential(*layers[:2]).eval(), *layers[2:]),
            ("0", "0.0", "0.1"),
        ),
        (
            lambda layers: nn.Sequential(
                Pretrained.from_pretrained(*layers[:2]).requires_grad_(False), *layers[2:]
            ),
            ("0", "0.0", "0.1"),
        ),
    ],
    ids=["whole", "backbone", "new head", "wrapped", "block", "frozen backbone"],
)
def test_which_parts_in_evaluation_mode_are_trained(tmp_path, arrange, frozen):
    job = Fitting(epochs=2)
    with job.run(tmp_path) as run:
        job.model = arrange(list(job.model))
        assert modes_in_training(job, run) == {frozen}
