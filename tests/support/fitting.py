"""A small classification job for any options of `fit`, and the plain loop that it must equal."""

import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
import torch._dynamo  # an optimizer would import it, and keep its caller's loaders alive
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import traincore

BATCHES = 5
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=50),
    "epoch": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "val/loss": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.5
    ),
}
SCHEDULERS["epoch/loss"] = SCHEDULERS["val/loss"]


class Points(Dataset):
    def __init__(self, size):
        self.x = torch.linspace(-9, 9, size * 3).reshape(size, 3).cos()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.randn() + torch.randn(3)
        return self.x[index] + 0.1 * noise, self.x[index].argmax()


def loss_fn(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": nn.functional.cross_entropy(logits, y), "preds": logits, "target": y}


def bits(module):
    shards = {
        k: t.to_local() if hasattr(t, "to_local") else t for k, t in module.state_dict().items()
    }
    return {name: t.cpu().numpy().tobytes() for name, t in shards.items()}


@dataclass
class Fitting:
    options: dict = field(default_factory=dict)
    """For `fit`. `schedule_on` also chooses the scheduler."""
    in_state: tuple = ()
    scheduler_inside: bool = False
    """The scheduler is built after the run is entered."""
    by_epoch: bool = False
    """The sampler shuffles by `set_epoch`."""
    workers: int = 0
    epochs: int = 3

    def build(self):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        self.model = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = None if self.scheduler_inside else self.build_scheduler()
        points = Points(18)
        self.sampler = DistributedSampler(points, 1, 0) if self.by_epoch else None
        self.train = DataLoader(
            points, 4, shuffle=not self.by_epoch, sampler=self.sampler, num_workers=self.workers
        )
        self.val = DataLoader(Points(7), 3)
        return self

    def build_scheduler(self):
        make = SCHEDULERS.get(self.options.get("schedule_on"))
        return make and make(self.optimizer)

    def run(self, folder, plugins=("checkpoint",), **settings):
        self.build()
        state = {name: getattr(self, name) for name in self.in_state}
        return traincore.Run(folder, state=state, plugins=plugins, **settings)

    def fit(self, run, **changes):
        arguments = {
            "model": self.model,
            "optimizer": self.optimizer,
            "loss_fn": loss_fn,
            "train": self.train,
            "val": self.val,
            "epochs": self.epochs,
            "scheduler": self.scheduler or self.build_scheduler(),
        }
        traincore.fit(run, **arguments | self.options | changes)
        return self.result(run.state.get("average"))

    def result(self, average):
        draws = random.random(), np.random.rand(), torch.rand(()).item()
        return bits(self.model), average and bits(average), draws

    def plain(self):
        """The result, and what `fit` should log as (step, phase, loss, accuracy)."""
        self.build()
        model, optimizer, option = self.model, self.optimizer, self.options.get
        scheduler, when = self.scheduler or self.build_scheduler(), option("schedule_on")
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(option("precision"))
        scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
        accumulate, every = option("accumulate", 1), option("evaluate_every")
        average, step, log = None, 0, []
        if decay := option("average_decay"):
            average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
            average.update_parameters(model)  # its first update only copies

        def forward(model, x, y, seen):
            with torch.autocast("cpu", dtype) if dtype else nullcontext():
                logits = model(x)
                loss = nn.functional.cross_entropy(logits, y)
            seen += [(loss.item(), right) for right in (logits.argmax(1) == y).tolist()]
            return loss

        def summarise(phase, seen):
            log.append((step, phase, *np.mean(seen, axis=0)))
            if when == f"{phase}/loss":
                scheduler.step(log[-1][2])

        @torch.no_grad()
        def validate():
            scored, seen = (average or model).eval(), []
            for x, y in self.val:
                forward(scored, x, y, seen)
            model.train()
            summarise("val", seen)

        for epoch in range(self.epochs):
            if self.by_epoch:
                self.sampler.set_epoch(epoch)
            seen = []
            for index, (x, y) in enumerate(self.train):
                start = index - index % accumulate
                size = min(accumulate, BATCHES - start)
                scaler.scale(forward(model, x, y, seen) / size).backward()
                if index + 1 < start + size:
                    continue
                if option("clip_norm"):
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), option("clip_norm"))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                step += 1
                if average:
                    average.update_parameters(model)
                if when == "step":
                    scheduler.step()
                if every and step % every == 0:
                    validate()
            if not every:
                validate()
            summarise("epoch", seen)
            if when == "epoch":
                scheduler.step()
        if every and step % every:  # the last evaluation leaves the generators as they were
            python, numpy = random.getstate(), np.random.get_state()
            with torch.random.fork_rng(devices=[]):
                validate()
            random.setstate(python)
            np.random.set_state(numpy)
        return self.result(average and average.module), log
