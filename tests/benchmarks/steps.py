"""What a step costs, with opening, the background threads and the final flush all counted."""

import gc
import logging
import statistics
import threading
import time
import warnings
from collections import defaultdict
from functools import partial
from unittest import mock

import torch

import traincore
from benchmarks.harness import compare, one_thread, quiet, report, scratch, seconds


def five(step):
    x = 1 / (step + 3)
    return {"loss": x, "accuracy": 1 - x, "lr": x * 0.1, "norm": x + 2, "speed": x * 7}


def per_step(work, count):
    return lambda folder: seconds(work, folder, count) / count * 1e6


def ours(folder, count):
    with traincore.Run(folder, plugins=["csv", "tensorboard"], strict=True) as run:
        for step in run.train(range(count)):
            run.log(five(step))


def cpu_by_thread(count=50_000, rounds=5):
    """Where the time of `ours` goes. The threads share the GIL, so their times add up."""
    figures, run_thread = defaultdict(list, all=[]), threading.Thread.run

    def timed(name, work):
        start = time.thread_time()
        work()
        figures[name].append((time.thread_time() - start) / count * 1e6)

    def run_timed(thread):
        timed(thread.name, partial(run_thread, thread))

    for _ in range(rounds):
        gc.collect()
        with scratch() as folder, mock.patch.object(threading.Thread, "run", run_timed):
            start = time.process_time()
            timed("training", partial(ours, folder, count))
            figures["all"].append((time.process_time() - start) / count * 1e6)
    report("five scalars a step: CPU by thread", "µs", figures)


def peer_loggers(folder, module):
    # Flushing the CSV less often than its default of 100 steps is as quick as it gets.
    return [
        module.CSVLogger(folder, flush_logs_every_n_steps=1000),
        module.TensorBoardLogger(folder, max_queue=1000),
    ]


def fabric(folder, count):
    import lightning.fabric

    fabric = lightning.Fabric(
        accelerator="cpu", loggers=peer_loggers(folder, lightning.fabric.loggers)
    )
    for step in range(count):
        fabric.log_dict(five(step), step)
    for logger in fabric.loggers:
        logger.finalize("success")


def trainer(folder, count):
    import lightning.pytorch

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log_dict(five(batch), batch_size=1)

        def configure_optimizers(self):
            return None

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    extras_off = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    loggers = peer_loggers(folder, lightning.pytorch.loggers)
    with warnings.catch_warnings(action="ignore"), quiet():
        lightning.Trainer(
            accelerator="cpu", max_epochs=1, logger=loggers, log_every_n_steps=1, **extras_off
        ).fit(Module(), range(count))


def summary_writer(folder, count):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, max_queue=1000) as writer:
        for step in range(count):
            for name, value in five(step).items():
                writer.add_scalar(name, value, step)


def ours_empty(folder, count):
    with traincore.Run(folder, plugins=[]) as run:
        for _ in run.train(range(count)):
            pass


def ignite_empty(folder, count):
    from ignite.engine import Engine

    Engine(lambda engine, batch: None).run(range(count))


def training_step(milliseconds):
    """A real step on one thread, and a function that sizes its batch to take that long now."""
    layers = [torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)]
    model, x = torch.nn.Sequential(*layers), torch.randn(256, 512)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def calibrate():
        nonlocal x
        for _ in range(3):
            taken = 1e3 * statistics.median(seconds(step) for _ in range(15))
            x = torch.randn(round(len(x) * milliseconds / taken), 512)

    calibrate()
    return model, step, calibrate


def time_steps(step, batches, log):
    """Where the time goes, in microseconds a step."""
    clock, in_steps, in_log, count = time.perf_counter, 0, 0, 0
    began, own_cpu, all_cpu = clock(), time.thread_time(), time.process_time()
    for _ in batches:
        start = clock()
        loss = step()
        middle = clock()
        log({"loss": loss})
        in_steps, in_log, count = in_steps + middle - start, in_log + clock() - middle, count + 1
    wall, own_cpu = clock() - began, time.thread_time() - own_cpu
    totals = {
        "step": in_steps,
        "`run.log`": in_log,
        "the loop and its hooks": wall - in_steps - in_log,
        "other threads' CPU": time.process_time() - all_cpu - own_cpu,
    }
    return {name: 1e6 * total / count for name, total in totals.items()}


def overhead(epochs=15, size=1000):
    """The machine drifts by far more than 2% between two loops, so their totals cannot be compared.
    What is compared is all that passes outside the step itself, and all CPU of other threads."""
    plugins = {"console": {}, "csv": {}, "tensorboard": {}, "checkpoint": {"every_epochs": None}}
    figures = defaultdict(list)
    with one_thread(), scratch() as folder, quiet():
        model, step, calibrate = training_step(5)
        plain = time_steps(step, range(size), id)
        item = time_steps(step, range(size), lambda values: values["loss"].item())
        with traincore.Run(folder, state={"m": model}, plugins=plugins) as run:
            for _ in run.epochs(epochs):
                calibrate()
                timed = time_steps(step, run.train(range(size)), run.log)
                figures["the step alone"].append(timed.pop("step"))
                added = {name: timed[name] - plain[name] for name in timed}
                for name, value in ({"all that is added": sum(added.values())} | added).items():
                    figures[name].append(value)
    figures["`loss.item()` in a plain loop"] = [item["`run.log`"] - plain["`run.log`"]]
    report("a 5 ms step, default plugins and TensorBoard", "µs", figures)


def main():
    logging_rivals = {
        "traincore": per_step(ours, 50_000),
        "Lightning Fabric": per_step(fabric, 5_000),
        "Lightning Trainer": per_step(trainer, 1_000),
        "`SummaryWriter`, no CSV": per_step(summary_writer, 5_000),
    }
    compare("five scalars a step to CSV and TensorBoard", "µs", logging_rivals)
    cpu_by_thread()
    empty = {"traincore": per_step(ours_empty, 300_000), "Ignite": per_step(ignite_empty, 300_000)}
    compare("an empty step", "µs", empty)
    overhead()
