"""One small, real training job, written twice: as a plain loop, and with traincore.

It draws from Python's, NumPy's and torch's generators in the data, the model and the loop.
"""

import copy
import random
from dataclasses import dataclass, field

import numpy as np
import torch
import torch._dynamo  # an optimizer would import it, and keep its caller's loaders alive
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import traincore

SAMPLES = 26
BATCH_SIZE = 4
BATCHES = 7


class Augmented(Dataset):
    def __init__(self, size):
        self.features = torch.linspace(-1, 1, size * 3).reshape(size, 3).cos()
        self.loaded = []

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = random.gauss(0, 1) + np.random.randn() + torch.randn(3)
        return self.features[index] + 0.1 * noise, self.features[index].sum(0, keepdim=True)


class Stream(IterableDataset):
    def __init__(self, size):
        self.samples = Augmented(size)

    def __iter__(self):
        return (self.samples[i] for i in torch.randperm(len(self.samples)).tolist())


@dataclass
class Job:
    epochs: int = 3
    workers: int = 0
    persistent: bool = False
    generator: str | None = None
    """`own`: each loader keeps one. `shared`: one for all. `by epoch` and `constant`: new seeds."""
    anew: bool = False
    stream: bool = False
    accumulate: int = 1
    baseline: bool = False
    evaluate_every: int | None = None
    break_at: int | None = None
    spawn: bool = False
    average_from: int | None = None
    """Put a frozen base before the model, and keep a moving average from this epoch on."""
    plugins: dict = field(default_factory=lambda: {"checkpoint": {"every_steps": 1}})
    options: dict = field(default_factory=dict)


class Parts:
    def __init__(self, job):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        self.job = job
        self.model = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
        )
        self.average = None
        if job.average_from is not None:
            base = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 3))
            self.model.insert(0, base.requires_grad_(False))
            self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.7)
        self.totals = {"epochs begun": 0, "samples": torch.zeros(())}
        self.shared = torch.Generator().manual_seed(4)
        self.data = {size: (Stream if job.stream else Augmented)(size) for size in (SAMPLES, 10)}
        self.train, self.val = self.loader(SAMPLES, 0), self.loader(10, 0)

    def state(self):
        names = ("model", "optimizer", "scheduler", "totals", "average")
        return {name: each for name in names if (each := getattr(self, name)) is not None}

    def loader(self, size, epoch):
        job = self.job
        seeds = {"own": size, "by epoch": size + epoch, "constant": size}
        generator = self.shared if job.generator == "shared" else None
        if job.generator in seeds:
            generator = torch.Generator().manual_seed(seeds[job.generator])
        return DataLoader(
            self.data[size],
            batch_size=BATCH_SIZE,
            shuffle=size == SAMPLES and not job.stream,
            num_workers=job.workers,
            persistent_workers=job.persistent,
            generator=generator,
            multiprocessing_context=("spawn" if job.spawn else "fork") if job.workers else None,
        )

    def begin_epoch(self, epoch):
        self.model.train()
        self.totals["epochs begun"] += 1
        self.scale = 1 + 0.1 * random.random() + 0.1 * torch.rand(()).item()
        if self.job.anew:
            self.train, self.val = self.loader(SAMPLES, epoch), self.loader(10, epoch)

    def backward(self, batch, group_size):
        x, y = batch
        loss = nn.functional.mse_loss(self.model(x * self.scale), y) * (1 + 0.01 * np.random.rand())
        (loss / group_size).backward()
        self.totals["samples"] += len(y)
        return loss

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average and self.totals["epochs begun"] > self.job.average_from:
            for mean, now in zip(self.average.parameters(), self.model.parameters(), strict=True):
                mean.data.lerp_(now.data, 0.1)

    def evaluate(self, batches, log):
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            for x, y in batches:
                log({"loss": nn.functional.mse_loss(self.model(x), y)}, len(y))
        self.model.train(was_training)

    def result(self):
        """All that must come out the same, the generators' next draws included."""
        tensors = self.model.state_dict()
        if self.average:
            tensors |= self.average.state_dict(prefix="average.")
        weights = {name: t.numpy().tobytes() for name, t in tensors.items()}
        totals = self.totals["epochs begun"], self.totals["samples"].item()
        return weights, totals, random.random(), np.random.rand(), torch.rand(()).item()


def plain(job):
    parts, step = Parts(job), 0
    if job.baseline:
        parts.evaluate(parts.val, lambda *_: None)
    for epoch in range(job.epochs):
        parts.begin_epoch(epoch)
        for index, batch in enumerate(parts.train):
            if index == job.break_at:
                break
            start = index // job.accumulate * job.accumulate
            group_size = min(job.accumulate, BATCHES - start) if job.accumulate > 1 else 1
            parts.backward(batch, group_size)
            if index + 1 == start + group_size:
                parts.step()
                step += 1
                if job.evaluate_every and step % job.evaluate_every == 0:
                    parts.evaluate(parts.val, lambda *_: None)
        parts.evaluate(parts.val, lambda *_: None)
        parts.scheduler.step()
    return parts.result()


def train(folder, job, trap=lambda place, run: None, parts=None):
    """`trap` is called at each place where a test may want the run to die."""
    parts = parts or Parts(job)
    with traincore.Run(folder, state=parts.state(), plugins=job.plugins, **job.options) as run:

        def log_evaluation(values, weight):
            run.log(values, weight)
            trap("evaluation", run)

        trap("entered", run)
        if job.baseline:
            parts.evaluate(run.evaluate(parts.val), log_evaluation)
        for epoch in run.epochs(job.epochs):
            parts.begin_epoch(epoch)
            run.log({"scale": parts.scale})
            trap("top", run)
            for batch in run.train(parts.train, accumulate=job.accumulate):
                if run.batch == job.break_at:
                    break
                run.log({"loss": parts.backward(batch, run.group_size)}, weight=len(batch[1]))
                trap("batch", run)
                if run.should_step:
                    parts.step()
                    if job.evaluate_every and run.step % job.evaluate_every == 0:
                        parts.evaluate(run.evaluate(parts.val), log_evaluation)
            trap("after training", run)
            parts.evaluate(run.evaluate(parts.val), log_evaluation)
            parts.scheduler.step()
            trap("after scheduler", run)
        run.log({"samples": parts.totals["samples"]})
        trap("after loops", run)
    return parts.result()


def plain_unbroken_and_broken(folder, job):
    """The results of the plain loop, of one attempt, and of an attempt for each boundary."""

    def stop_after_one_checkpoint(place, run):
        if place == "entered":
            run.on("checkpoint_start")(lambda: run.request_stop())

    while True:
        result = train(folder / "broken", job, stop_after_one_checkpoint)
        if traincore.read_run(folder / "broken").status == "completed":
            return plain(job), train(folder / "unbroken", job), result


class CrashError(Exception):
    pass


def crash_at(place, step):
    def trap(here, run):
        if here == place and run.step >= step:
            raise CrashError

    return trap


def timeless(folder):
    return [(r.number, r.step, r.epoch, r.phase, dict(r.values)) for r in traincore.history(folder)]


def timeless_csv(folder):
    rows = (line.split(",") for line in (folder / "metrics.csv").read_text().splitlines())
    return [row[:2] + row[3:] for row in rows]


def files_in(folder):
    """Every path below a folder with its bytes, to show that nothing changed."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
