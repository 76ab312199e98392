"""One small Lightning script, which runs with the stock Trainer or with ours.

A job is a dict of settings, so that a test can describe one without importing Lightning.
"""

import logging
import os
import signal
import sys
import warnings
from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers, tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, default_collate

import traincore
import traincore_lightning
from support import check_resume
from support.overlap import with_and_without_overlap
from support.pages import run_page
from support.training import BATCH_SIZE, SAMPLES, Augmented, Stream

DEFAULTS = {
    "trainer": {},  # its arguments
    "loader": {},  # the arguments of every DataLoader
    "data": "one",  # or "stream", or a mode of CombinedLoader
    "schedule": "step",
    "lr": 0.02,
    "manual": False,
    "callbacks": [],  # each a class's name and its arguments
    "draws_in_hooks": False,
    "signal_at": None,  # a hook, and the count of training batches from which it sends the signal
    "signal": signal.SIGKILL,
    "traincore": {"plugins": {"csv": {}, "checkpoint": {"every_steps": 2}}},
    "fit": {},  # its arguments
}
Pair = namedtuple("Pair", "x y")


def as_pair(samples):
    return Pair(*default_collate(samples))


class Data(lightning.LightningDataModule):
    """Its state scales the inputs."""

    def __init__(self, job, batch_size=BATCH_SIZE):
        super().__init__()
        self.save_hyperparameters("batch_size")
        self.job, self.transfers = job, 0

    def train_dataloader(self):
        if self.job.data == "stream":
            return self.loader(Stream(SAMPLES))
        if self.job.data == "pairs":
            return self.loader(Stream(SAMPLES), collate_fn=as_pair)
        main = self.loader(Augmented(SAMPLES + self.trainer.current_epoch), shuffle=True)
        if self.job.data == "one":
            return main
        other = self.loader(Augmented(2 * BATCH_SIZE), shuffle=True)
        return CombinedLoader({"main": main, "other": other}, self.job.data)

    def val_dataloader(self):
        return self.loader(Augmented(10))

    def loader(self, dataset, **arguments):
        return DataLoader(dataset, self.hparams.batch_size, **arguments, **self.job.loader)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if isinstance(batch, dict):
            batch = [torch.cat(each) for each in zip(*filter(None, batch.values()), strict=True)]
        self.transfers += 1
        return batch[0] * (1 + self.transfers / 100), batch[1]

    def state_dict(self):
        return {"transfers": self.transfers}

    def load_state_dict(self, state):
        self.transfers = state["transfers"]


class Model(lightning.LightningModule):
    def __init__(self, job, lr=0.02):
        super().__init__()
        self.save_hyperparameters("lr")
        self.job = job
        self.automatic_optimization = not job.manual
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.head = nn.Linear(8, 1)
        self.error = torchmetrics.MeanAbsoluteError()
        self.worst = torchmetrics.MaxMetric()
        self.hidden = Counter()  # only the checkpoint hooks save it

    def loss_of(self, batch):
        x, y = batch
        output = self.head(self.body(torch.cat([x, -x])))[: len(x)]  # a batch may have one sample
        return nn.functional.mse_loss(output, y), output

    def training_step(self, batch, batch_idx):
        loss, output = self.loss_of(batch)
        self.hidden.count += 1
        loss = loss * (1 + self.hidden.count / 100 + batch_idx / 50)
        self.error(output, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("size", float(len(output)), on_step=False, on_epoch=True, **SUMMED)
        self.log("error", self.error, on_step=True, on_epoch=True)
        if self.job.manual:
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:  # the second accumulates
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()
        return loss

    def validation_step(self, batch):
        loss, _ = self.loss_of(batch)
        self.log("val_loss", loss, sync_dist=True)
        self.log("rising", float(self.trainer.global_step), sync_dist=True)
        self.worst.update(loss)

    def on_validation_epoch_end(self):
        self.log("worst", self.worst.compute(), sync_dist=True)

    def on_train_start(self):
        self.worst.reset()
        self.draw()

    def on_train_epoch_start(self):
        self.hidden.count += 10
        self.draw()

    def on_train_epoch_end(self):
        self.log("count", float(self.hidden.count), sync_dist=True)
        self.log("late_val", -float(self.current_epoch), sync_dist=True)
        self.draw()

    def on_train_end(self):
        self.draw()

    def draw(self):
        if self.job.draws_in_hooks:
            self.head.bias.data += torch.randn(1) / 10

    def on_save_checkpoint(self, checkpoint):
        checkpoint["count"] = self.hidden.count

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["hyper_parameters"] == {"lr": self.hparams.lr}
        self.hidden.count = checkpoint["count"]

    def configure_optimizers(self):
        lr, schedule = self.hparams.lr, self.job.schedule
        if self.job.manual:
            first = torch.optim.Adam(self.body.parameters(), lr)
            second = torch.optim.SGD(self.head.parameters(), lr, momentum=0.9)
            return [first, second], [lr_scheduler.ExponentialLR(first, 0.9)]
        optimizer = torch.optim.Adam(self.parameters(), lr)
        if schedule == "one cycle":
            steps = self.trainer.estimated_stepping_batches
            config = {
                "scheduler": lr_scheduler.OneCycleLR(optimizer, lr, steps),
                "interval": "step",
            }
        elif schedule in ("step", "epoch"):
            config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": schedule}
        else:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            config = {"scheduler": plateau, "monitor": schedule}
        return {"optimizer": optimizer, "lr_scheduler": config}


SUMMED = {"reduce_fx": "sum", "sync_dist": True}


class Counter:
    count = 0


class Watcher(lightning.Callback):
    """Notes what Lightning itself has computed, and sends the job's signal."""

    def __init__(self, job):
        self.job, self.losses, self.validations, self.epochs = job, [], [], []

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(trainer.callback_metrics["loss"].item())
        self.send_signal("batch", trainer)

    def on_validation_batch_end(self, trainer, *_):
        self.send_signal("validation", trainer)

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.validations.append(numbers(trainer.callback_metrics))

    def on_train_epoch_end(self, trainer, _):
        self.epochs.append(numbers(trainer.callback_metrics))
        self.send_signal("epoch end", trainer)

    def on_train_end(self, trainer, _):
        self.send_signal("end", trainer)

    def send_signal(self, hook, trainer):
        where, batches = self.job.signal_at or (None, 0)
        if where == hook and trainer.fit_loop.total_batch_idx + 1 >= batches:
            self.job.signal_at = None
            trainer.run.checkpoints()  # waits for the commit, so that the resume point is known
            if trainer.is_global_zero:
                os.kill(os.getpid(), self.job.signal)


def numbers(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def silence_lightning():
    logging.getLogger("lightning").setLevel(logging.WARNING)
    for part in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{part}").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "The `srun` command is available")  # where SLURM is installed
    # The stock Trainer gives these too.
    for text in ("many workers", "LeafSpec", "logging interval", "worker processes", "GPU avail"):
        warnings.filterwarnings("ignore", f"(?s).*{text}")


def prepare(folder, settings, *, is_stock=False):
    silence_lightning()
    job = SimpleNamespace(**DEFAULTS | settings)
    lightning.seed_everything(0, verbose=False)
    chosen = [getattr(callbacks, name)(**arguments) for name, arguments in job.callbacks]
    arguments = {
        "default_root_dir": folder,
        "accelerator": "cpu",
        "max_epochs": 3,
        "logger": False,
        "enable_checkpointing": any(isinstance(it, callbacks.Checkpoint) for it in chosen),
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "callbacks": [Watcher(job), *chosen],
    } | job.trainer
    if arguments["logger"]:
        arguments["logger"] = loggers.CSVLogger(folder)
    if is_stock:
        return lightning.Trainer(**arguments), job
    return traincore_lightning.Trainer(traincore=job.traincore, **arguments), job


def fit(folder, settings, is_stock=False):
    trainer, job = prepare(folder, settings, is_stock=is_stock)
    model = Model(job, job.lr)
    trainer.fit(model, Data(job), **job.fit)
    watcher, saver = trainer.callbacks[0], trainer.checkpoint_callback
    return SimpleNamespace(
        weights=numbers(model.state_dict()),
        position=(trainer.current_epoch, trainer.global_step),
        metrics=numbers(trainer.callback_metrics),
        losses=watcher.losses,
        validations=watcher.validations,
        epochs=watcher.epochs,
        best=saver
        and trainer.validate(datamodule=Data(job), ckpt_path="best", verbose=False)
        and (os.path.relpath(saver.best_model_path, folder)),
    )


def fit_on_rank(rank, folder, settings, is_stock=False):
    os.environ["LOCAL_RANK"] = str(rank)  # Lightning then starts no processes
    trainer = settings.get("trainer", {}) | {"devices": 2, "strategy": "ddp"}
    return fit(folder, settings | {"trainer": trainer}, is_stock)


def run_code(folder, code):
    """Run a test's few lines among this module's names, and return their `result`."""
    os.chdir(folder)
    silence_lightning()
    exec(code, variables := globals() | {"folder": folder, "Tuner": tuner.Tuner})
    return variables.get("result")


def run_manual_page(folder, page):
    os.chdir(folder)
    return list(run_page(page))


def rehearse(folder, script):
    os.chdir(folder)
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}  # click replaces them with no files
    os.register_at_fork(after_in_child=lambda: vars(sys).update(streams))
    result = check_resume.check(script, "--steps", 25, setup="")
    return result.exit_code, result.stdout + result.stderr


class PlainLoop(nullcontext):
    """Stands in for a `Run`, to find the weights that a loop gives without traincore."""

    def __init__(self, *_, **__):
        super().__init__(self)
        self.epochs, self.log = range, lambda *_, **__: None

    def train(self, loader, accumulate):
        for index, batch in enumerate(loader):
            first = index - index % accumulate
            self.group_size = min(accumulate, len(loader) - first)
            self.should_step = index + 1 == first + self.group_size
            yield batch


def run_fabric_recipe(rank, folder, size, kill_after, is_plain):
    """The environment is what `fabric run` sets."""
    os.chdir(folder)
    silence_lightning()
    os.environ.update(LT_CLI_USED="1", LT_DEVICES=str(size), LOCAL_RANK=str(rank))
    make_run = traincore.Run

    def make_doomed_run(*arguments, **named):
        run = make_run(*arguments, **named)

        @run.on("step_start")
        def kill():
            if run.step > kill_after:
                run.checkpoints()
                os.kill(os.getpid(), signal.SIGKILL)

        return run

    traincore.Run = PlainLoop if is_plain else make_doomed_run if kill_after else make_run
    return numbers(run_page("fabric.md")["model"].state_dict())


def load_without_fabric(folder):
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Linear(16, 1))
    traincore.load(
        folder, state={"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    )
    return numbers(model.state_dict())


def fit_with_overlap(folder):
    def train(folder, options):
        job = {"callbacks": [("EMAWeightAveraging", {})], "draws_in_hooks": True}
        job |= {"trainer": {"max_epochs": 2}, "traincore": {"plugins": {"checkpoint": options}}}
        fit(folder, job)

    return with_and_without_overlap(folder, train)
