"""Kill real runs at random moments, with other faults and commands, and count what went wrong."""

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
from benchmarks.harness import quiet, scratch, seconds
from benchmarks.steering import PHASE, Steering
from support import tensorboard_reader
from support.processes import Child
from support.training import Job, Parts, plain, timeless, timeless_csv, train
from traincore._sinks import dispatcher
from traincore_checkpoint import _overlap, _staging
from traincore_checkpoint._frozen.digests import digest_of
from traincore_checkpoint._frozen.shared_files import read_places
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
    Job(epochs=30, average_from=15),
    Job(epochs=12, average_from=4, workers=2, persistent=True, accumulate=2, baseline=True),
    Job(epochs=20, average_from=10, generator="own", evaluate_every=4),
]
# Each job is run with each of these options of the checkpoint plugin.
CHECKPOINT_OPTIONS = [
    {"frozen": frozen, "overlap": overlap}
    for frozen in ("copy", "share", "skip")
    for overlap in (False, True)
]
FAULTS = ["SIGKILL"] * 7 + ["SIGTERM", "failed writes", "damage"]
SHARE_WITH_COMMAND = 0.3  # of the starts, for a command before one and again for one beside it


def with_options(job, options):
    return replace(job, plugins=PLUGINS | {"checkpoint": PLUGINS["checkpoint"] | options})


def suffer(folder, job, fault, delay):
    def strike():
        if fault == "failed writes":  # from now on, the kernel refuses to let any file grow
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        elif fault == "SIGTERM":
            os.killpg(0, signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    _index.SPACING = 1000  # so that these short runs have some, as long ones do
    dispatcher.TICK = 0.05  # so that they live to see a command
    if job.plugins["checkpoint"]["overlap"]:
        # So that these small tensors are copied and hashed later, as large ones are.
        _staging._LARGE = _overlap._WORTH_A_HOOK = 1
    timer = threading.Timer(delay, strike)
    timer.start()
    try:
        return train(folder, job)
    finally:
        timer.cancel()


def can_be_survived(file, whole, job):
    """Damage to a shared file reaches the `whole` checkpoint too, so the script must mend it."""
    if not (whole / file.name).exists() or not file.samefile(whole / file.name):
        return True
    return read_places(file).keys() <= set(map(digest_of, Parts(job).model.parameters()))


def damage(folder, job, chance):
    """Flip a bit in the newest checkpoint, if a whole one stands behind it."""
    *older, newest = sorted(folder.glob("checkpoints/step-*")) or [None]
    for checkpoint in older:
        with suppress(traincore.DamagedCheckpointError), quiet():
            traincore.load(checkpoint)
            files = sorted(newest.glob("*.safetensors"))
            file = chance.choice([f for f in files if can_be_survived(f, checkpoint, job)])
            data = bytearray(file.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
            return True
    return False


def rows_of(folder):
    """Without the reports, which `Steering` counts."""
    records = enumerate(row[1:] for row in timeless(folder) if PHASE not in row)
    lines = (row for row in timeless_csv(folder) if PHASE not in row)
    points = tensorboard_reader.read_scalars(folder).items()
    on_board = [(tag, point) for tag, curve in points if PHASE not in tag for point in curve]
    return Counter(map(repr, [*records, *lines, *on_board]))


def run_to_the_end(steering, job, longest_delay, chance, counts):
    for _ in range(150):
        # Or a machine that has slowed down would see every start killed before its first commit.
        longest_delay *= 1.02
        if chance.random() < SHARE_WITH_COMMAND:
            steering.between_starts()
        fault, folder = chance.choice(FAULTS), steering.folder
        if fault == "damage":
            counts["damaged checkpoints"] += damage(folder, job, chance)
            continue
        with Child(suffer, folder, job, fault, delay := chance.uniform(0, longest_delay)) as child:
            if chance.random() < SHARE_WITH_COMMAND:
                steering.beside_the_run(chance.uniform(0, delay))
            child.wait()
        steering.after_start()
        if child.code == 0 and traincore.read_run(folder).status == "stopped":
            continue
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
    wrong = Counter(dict.fromkeys(("wrong weights", "lost rows", "doubled rows", "lost pins"), 0))
    jobs = [with_options(job, options) for job in JOBS for options in CHECKPOINT_OPTIONS]
    with scratch() as root:
        expected, delays = [], []
        for index, job in enumerate(jobs):
            with quiet():
                took = seconds(train, root / f"unbroken-{index}", job)
            expected.append((plain(job), rows_of(root / f"unbroken-{index}")))
            delays.append(max(0.7, took / 3))  # so that a slow or busy machine makes progress
        while counts["SIGKILL"] < kills or counts["runs"] < len(jobs):
            index, folder = counts["runs"] % len(jobs), root / str(counts["runs"])
            steering = Steering(folder, chance, counts)
            result = run_to_the_end(steering, jobs[index], delays[index], chance, counts)
            (weights, rows), found = expected[index], rows_of(steering.folder)
            if steering.skips:
                with quiet():
                    weights = steering.unbroken_run(
                        other := root / f"{folder.name}-skips", jobs[index]
                    )
                rows = rows_of(other)
            wrong.update(steering.faults())
            wrong["wrong weights"] += result != weights
            wrong["lost rows"] += (rows - found).total()
            wrong["doubled rows"] += (found - rows).total()
            counts["runs"] += 1
            print(
                ", ".join(f"{n} {name}" for name, n in (*counts.items(), *wrong.items())),
                flush=True,
            )
    sys.exit(1 if wrong.total() else 0)
