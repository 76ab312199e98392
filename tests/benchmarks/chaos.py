"""Kill real runs at random moments, mixed with other faults, and count what came out wrong."""

import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import traincore
from benchmarks.harness import quiet, scratch
from support import tensorboard_reader
from support.processes import run_child
from support.training import Job, plain, timeless, timeless_csv, train
from traincore_checkpoint import _staging
from traincore_tensorboard import _index

KILLS = 200
PLUGINS = {
    "console": {},
    "csv": {},
    "tensorboard": {},
    "checkpoint": {"every_steps": 3, "monitor": "val/loss"},
    "early-stopping": {"monitor": "val/loss", "patience": 999},
    # Its speeds and memory differ from run to run, so they could not be compared.
    "monitor": {"every": None},
}
JOBS = [
    Job(epochs=30, plugins=PLUGINS),
    Job(epochs=12, plugins=PLUGINS, workers=2, persistent=True, accumulate=2, baseline=True),
    Job(epochs=20, plugins=PLUGINS, generator="own", evaluate_every=4),
]
# Each job is run with each of these options of the checkpoint plugin.
CHECKPOINT_OPTIONS = [{}, {"overlap": True}]
FAULTS = ["SIGKILL"] * 7 + ["SIGTERM", "failed writes", "damage"]


def with_options(job, options):
    return replace(job, plugins=job.plugins | {"checkpoint": job.plugins["checkpoint"] | options})


def suffer(folder, job, fault, seconds):
    def strike():
        if fault == "failed writes":  # from now on, the kernel refuses to let any file grow
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        elif fault == "SIGTERM":
            os.killpg(0, signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    _index.SPACING = 1000  # so that these short runs have some, as long ones do
    if job.plugins["checkpoint"].get("overlap"):
        _staging._LARGE = 1  # so that these small tensors are copied later, as large ones are
    timer = threading.Timer(seconds, strike)
    timer.start()
    try:
        return train(folder, job)
    finally:
        timer.cancel()


def damage(folder, chance):
    """Flip a bit in the newest checkpoint, if a whole one stands behind it."""
    *older, newest = sorted(folder.glob("checkpoints/step-*")) or [None]
    for checkpoint in older:
        with suppress(traincore.DamagedCheckpointError):
            traincore.load(checkpoint)
            file = chance.choice(sorted(newest.glob("*.safetensors")))
            data = bytearray(file.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
            return True
    return False


def rows_of(folder):
    points = tensorboard_reader.read_scalars(folder).items()
    on_board = [(tag, point) for tag, curve in points for point in curve]
    return Counter(map(repr, [*timeless(folder), *timeless_csv(folder), *on_board]))


def run_to_the_end(folder, job, chance, counts):
    for _ in range(500):
        fault = chance.choice(FAULTS)
        if fault == "damage":
            counts["damaged checkpoints"] += damage(folder, chance)
            continue
        child = run_child(suffer, folder, job, fault, chance.uniform(0, 0.7))
        if child.code == 0 and fault != "failed writes":
            return child.result
        if fault == "SIGKILL" and child.code != -signal.SIGKILL:
            sys.exit(f"A run did not resume:\n{child.output}")
        counts[fault] += 1
    sys.exit("A run makes no progress.")


def main(kills=KILLS):
    plugins = [f"traincore_{name.replace('-', '_')}" for name in PLUGINS]
    multiprocessing.set_forkserver_preload(
        ["benchmarks.chaos", "traincore_checkpoint._plugin", "traincore._run.run", *plugins]
    )
    chance, counts = random.Random(0), Counter()
    wrong = Counter(dict.fromkeys(("wrong weights", "lost rows", "doubled rows"), 0))
    jobs = [with_options(job, options) for job in JOBS for options in CHECKPOINT_OPTIONS]
    with scratch() as root:
        expected = []
        for index, job in enumerate(jobs):
            with quiet():
                train(root / f"unbroken-{index}", job)
            expected.append((plain(job), rows_of(root / f"unbroken-{index}")))
        while counts["SIGKILL"] < kills or counts["runs"] < len(jobs):
            index, folder = counts["runs"] % len(jobs), root / str(counts["runs"])
            result = run_to_the_end(folder, jobs[index], chance, counts)
            (weights, rows), found = expected[index], rows_of(folder)
            wrong["wrong weights"] += result != weights
            wrong["lost rows"] += (rows - found).total()
            wrong["doubled rows"] += (found - rows).total()
            counts["runs"] += 1
            print(
                ", ".join(f"{n} {name}" for name, n in (*counts.items(), *wrong.items())),
                flush=True,
            )
    sys.exit(1 if wrong.total() else 0)
