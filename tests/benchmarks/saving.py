"""Saving and restoring 1 GiB, and 10,000 small tensors."""

import ctypes
import itertools
import mmap
import os
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import traincore
from benchmarks.harness import compare, one_thread, report, scratch, seconds
from benchmarks.steps import training_step

ROUNDS = 5


def model_of(count, size):
    return torch.nn.ParameterList(torch.randn(size) for _ in range(count))


def run_of(folder, model, **options):
    plugins = {"checkpoint": {"keep_last": 99, "every_epochs": None, **options}}
    return traincore.Run(folder, state={"model": model}, plugins=plugins)


def synced(save):
    def save_and_sync(model, folder):
        save(dict(model.state_dict()), folder / "file")
        with (folder / "file").open("rb") as file:
            os.fsync(file.fileno())

    return save_and_sync


def disk_alone(data, folder, *, writers=1, flags=0, sync=True):
    """No copy, checksum or format: aligned memory straight to a file, and synced."""
    descriptor = os.open(folder / "file", os.O_WRONLY | os.O_CREAT | os.O_DIRECT | flags)
    os.posix_fallocate(descriptor, 0, len(data))
    view, chunk = memoryview(data), 64 << 20

    def write(start):
        return os.pwrite(descriptor, view[start : start + chunk], start)

    with ThreadPoolExecutor(writers) as pool:
        assert sum(pool.map(write, range(0, len(data), chunk))) == len(data)
    if sync:
        os.fsync(descriptor)
    os.close(descriptor)


def random_bytes(size):
    data = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    torch.frombuffer(data, dtype=torch.float32).uniform_()
    return data


def ways_to_the_disk():
    """Whether any way of writing would let a commit be quicker."""
    data = random_bytes(1 << 30)

    def way(**options):
        return lambda folder: 1e3 * seconds(partial(disk_alone, data, folder, **options))

    rivals = {
        "direct writes, then fsync": way(),
        "four at a time, then fsync": way(writers=4),
        "four at a time, each synced": way(writers=4, flags=os.O_DSYNC),
        "direct writes, never synced": way(sync=False),
    }
    compare("1 GiB: the disk alone", "ms", rivals)


def async_save(model, folder):
    """Returns the wait, and the time until the files are synced."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        future = dcp.async_save(model.state_dict(), checkpoint_id=folder, no_dist=True)
        wait = time.perf_counter() - start
        future.result()
    return wait, time.perf_counter() - start


def saves(title, model):
    copies = [torch.zeros_like(tensor) for tensor in model.state_dict().values()]

    def copy():
        for target, tensor in zip(copies, model.state_dict().values(), strict=True):
            target.copy_(tensor)

    peers = {
        "`torch.save` + fsync": synced(torch.save),
        "safetensors + fsync": synced(safetensors.torch.save_file),
    }
    data = random_bytes(sum(tensor.nbytes for tensor in copies))
    peers["the disk alone"] = lambda _, folder: disk_alone(data, folder)
    waits = {name: [] for name in ("one copy in memory", "traincore", "`dcp.async_save`")}
    totals = {name: [] for name in ("traincore", *peers, "`dcp.async_save`")}
    with scratch() as folder, run_of(folder, model) as run:
        steps = run.train(range(ROUNDS + 2))
        next(steps)
        for _ in range(ROUNDS + 1):
            run.request_checkpoint()
            waits["traincore"].append(wait := seconds(next, steps))
            totals["traincore"].append(wait + seconds(run.checkpoints))
            for name, save in peers.items():
                with scratch() as other:
                    totals[name].append(seconds(save, model, other))
            with scratch() as other:
                for figures, figure in zip((waits, totals), async_save(model, other), strict=True):
                    figures["`dcp.async_save`"].append(figure)
            waits["one copy in memory"].append(seconds(copy))
        list(steps)
    for what, figures in (("training's wait", waits), ("on disk and synced", totals)):
        report(f"{title}: {what}", "ms", {k: [1e3 * x for x in v[1:]] for k, v in figures.items()})


def restores(title, model):
    def ours(_):
        def resume():
            with run_of(folder / "run", model):
                pass

        return 1e3 * seconds(resume)

    def peer(load):
        return lambda _: 1e3 * seconds(lambda: model.load_state_dict(load()))

    with scratch() as folder:
        with run_of(folder / "run", model) as run:
            list(run.train([0]))
        torch.save(model.state_dict(), folder / "file.pt")
        safetensors.torch.save_file(model.state_dict(), folder / "file.safetensors")
        rivals = {
            "traincore, verified": ours,
            "`torch.load`": peer(lambda: torch.load(folder / "file.pt")),
            "`torch.load(mmap=True)`": peer(lambda: torch.load(folder / "file.pt", mmap=True)),
            "safetensors": peer(lambda: safetensors.torch.load_file(folder / "file.safetensors")),
        }
        compare(f"{title}: restored, from the page cache", "ms", rivals)


def steps_beside_a_save(model, rounds=15):
    """Each save is set against the steps just before it, since the machine drifts."""
    figures, saved = {"just before a save": [], "during it": []}, []
    with one_thread(), scratch() as folder, run_of(folder, model, keep_last=1) as run:
        _, step, calibrate = training_step(5)
        run.on("checkpoint_saved")(lambda: saved.append(True))
        steps = run.train(itertools.count())
        for _ in range(rounds):
            calibrate()
            before = [seconds(step) for _ in itertools.islice(steps, 200)]
            saved.clear()
            run.request_checkpoint()
            during = [seconds(step) for _ in itertools.takewhile(lambda _: not saved, steps)]
            for values, times in zip(figures.values(), (before, during), strict=True):
                values.append(1e3 * statistics.mean(times))
        run.request_stop(save=False)
        list(steps)
    report("a 5 ms step beside a 1 GiB save", "ms", figures)


def peak_memory(model):
    def added(work):
        def measure(folder):
            ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide it
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
            before = resident("VmRSS")
            work(folder)
            return resident("VmHWM") - before

        return measure

    def ours(background):
        def save(folder):
            with run_of(folder, model, background=background, every_steps=1) as run:
                list(run.train(range(2)))

        return added(save)

    rivals = {
        "traincore": ours(True),
        "traincore, `background=False`": ours(False),
        "`dcp.async_save`": added(lambda folder: async_save(model, folder)),
    }
    compare("1 GiB: peak memory added by saving", "MiB", rivals, rounds=1)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def main():
    large = model_of(64, 1 << 22)
    for title, model in (("1 GiB", large), ("10,000 tensors of 1 KiB", model_of(10_000, 256))):
        saves(title, model)
        restores(title, model)
    ways_to_the_disk()
    steps_beside_a_save(large)
    peak_memory(large)
