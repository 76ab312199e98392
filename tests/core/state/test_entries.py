"""Entries beyond modules and optimizers: bare tensors, schedulers that hold things, configs."""

import functools

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler, swa_utils

import traincore
from traincore import StateError


def test_bare_tensors_and_arrays(assert_exact):
    def script(job):
        model, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
        total, counts = torch.zeros(2, 2).T, np.zeros(3, np.int16)
        both = {"total": total}

        def count(number):
            total.add_(number)
            counts[number % 3] += 1
            scale.requires_grad_(number != 7)

        optimizer = AdamW([scale, *model.parameters()], 0.1)
        with job.run(both=both, opt=optimizer, m=model, s=scale, t=total, c=counts) as run:
            job.train(run, lambda x: model(x) * scale, optimizer, top=count, step=count)
        assert both["total"] is total
        return scale.item(), total.tolist(), counts.tolist()

    assert_exact(script)


@pytest.mark.parametrize(
    ("other", "message"),
    [(torch.zeros(1, 2), r"x: it has shape \(1, 2\), but \(2,\)"), (np.zeros(2), "no ndarray")],
)
def test_a_bare_tensor_that_does_not_fit_is_refused(other, message, start, tmp_path):
    def script(job):
        with job.run(x=torch.ones(2)) as run:
            list(run.train("a"))

    start(script)
    assert traincore.load(tmp_path / "run").state["x"].tolist() == [1, 1]
    with pytest.raises(StateError, match=message):
        traincore.load(tmp_path / "run", {"x": other})


def test_a_read_only_array_is_refused(tmp_path):
    with pytest.raises(StateError, match="read-only"):
        traincore.Run(tmp_path, state={"x": np.broadcast_to(0, 2)})


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then, then.outer = then, self
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.then.step()
        return self.then.get_last_lr()


class Decay:
    def __init__(self):
        self.factor = 1.0

    def __call__(self, _):
        self.factor *= 0.9
        return self.factor


class HandWritten:
    """Is none of torch's, and gives all that it holds as its state."""

    def __init__(self, optimizer):
        self.opt, self.steps = optimizer, 0
        self.factors = [Decay(), functools.partial(pow, 0.9), self.factor, lambda step: 1 / step]

    def factor(self, step):
        return step + self.steps

    def step(self):
        self.steps += 1
        self.opt.param_groups[0]["lr"] = sum(each(self.steps) for each in self.factors) / 500

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)


SCHEDULERS = {
    "nested": lambda o: WarmUp(o, cosine(o)),
    "nested twice": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LambdaLR(o, Decay()), WarmUp(o, cosine(o))], [3]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.MultiStepLR(o, [5])]
    ),
    "swa": lambda o: swa_utils.SWALR(o, 0.01, 8),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, scale_fn=Decay()),
    "hand-written": HandWritten,
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_that_hold_other_objects(kind, assert_exact):
    def script(job):
        model = nn.Linear(4, 1)
        scheduler = SCHEDULERS[kind](optimizer := SGD(model.parameters(), 0.1, 0.9))
        job.fit(model, optimizer, state={"scheduler": scheduler}, step=lambda _: scheduler.step())

    assert_exact(script, [[1, 4, 6, 8]])


def test_a_nested_scheduler_inside_accelerates_wrapper(assert_exact):
    accelerate = pytest.importorskip("accelerate")

    def script(job):
        model = nn.Linear(4, 1)
        optimizer = SGD(model.parameters(), 0.1)
        scheduler = WarmUp(optimizer, cosine(optimizer))
        optimizer, scheduler = accelerate.Accelerator(cpu=True).prepare(optimizer, scheduler)
        job.fit(model, optimizer, state={"scheduler": scheduler}, step=lambda _: scheduler.step())

    assert_exact(script, [[4, 8]])


class Configured(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, config):
        self.config = config
        super().__init__(optimizer)

    def get_lr(self):
        return [self.config.rates[self.last_epoch % 2]] * len(self.optimizer.param_groups)


def test_omegaconf_containers(assert_exact):
    def script(job):
        config = OmegaConf.create(
            {
                "beta": 0.8,
                "adam": {"betas": ["${beta}", 0.9]},
                "schedule": {"rates": [0.1, 0.01], "unset": "???"},
                "progress": {"seen": [], "inner": {"steps": 0}, "beta": "${beta}"},
            }
        )
        OmegaConf.set_struct(config, True)
        model, bare = nn.Linear(4, 1), OmegaConf.create({"steps": 0})
        optimizer = AdamW([{"params": [model.weight], **config.adam}])
        scheduler = Configured(optimizer, config.schedule)
        inner, notes = config.progress.inner, {"progress": config.progress}

        def top(epoch):
            config.progress.seen.append(epoch)
            if epoch == 1:
                optimizer.add_param_group({"params": [model.bias], **config.adam})

        def step(_):
            scheduler.step()
            inner.steps += 1
            bare.steps += 1

        state = {"scheduler": scheduler, "notes": notes, "bare": bare}
        job.fit(model, optimizer, state=state, top=top, step=step)
        assert isinstance(notes["progress"], DictConfig)
        return OmegaConf.to_container(config), bare.steps

    assert_exact(script)


def test_a_config_is_stored_plain_and_without_the_environment(start, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hush")

    def script(job):
        config = OmegaConf.create({"key": "${oc.env:SOME_KEY}", "a": [1], "b": "${a}"})
        with job.run(notes={"config": config}) as run:
            list(run.train("a"))

    start(script)
    stored = traincore.load(tmp_path / "run").state["notes"]["config"]
    assert type(stored) is dict
    assert stored == {"key": "${oc.env:SOME_KEY}", "a": [1], "b": [1]}
