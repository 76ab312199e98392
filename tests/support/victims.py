"""Jobs that signal or kill their own process at a chosen moment."""

import itertools
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import traincore
from support import training


def signal_at(folder, job, place, step, number, whole_group=False):
    sent = []

    def trap(here, run):
        if here == place and run.step >= step and not sent:
            sent.append(number)
            if number == signal.SIGKILL:
                run.checkpoints()  # so that the test knows which checkpoint is the newest
            (os.killpg if whole_group else os.kill)(os.getpid(), number)

    return training.train(folder, job, trap)


def kill_after(folder, job, seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    timer.daemon = True
    timer.start()
    return training.train(folder, job)


def stall_after_signals(folder, job, step, numbers):
    """No boundary comes after the signals."""

    def trap(here, run):
        if here == "evaluation" and run.step >= step:
            for number in numbers:
                signal.raise_signal(number)
            time.sleep(600)

    return training.train(folder, job, trap)


def with_own_handler(folder, job, exit_code):
    def handler(number, frame):
        print("own handler ran", flush=True)
        if exit_code:
            sys.exit(exit_code)

    signal.signal(signal.SIGTERM, handler)
    try:
        signal_at(folder, job, "batch", 3, signal.SIGTERM)
    finally:
        print("restored:", signal.getsignal(signal.SIGTERM) is handler, flush=True)


def with_ignored_signal(folder, job):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return signal_at(folder, job, "batch", 3, signal.SIGUSR1)


def hold_folder(folder, ready, job):
    def trap(here, run):
        if here == "batch":
            ready.touch()
            time.sleep(600)

    training.train(folder, job, trap)


def with_hung_sink(folder):
    class Hung:
        @traincore.hookimpl
        def write_records(self, records):
            threading.Event().wait()

    job = training.Job(plugins=[Hung(), "checkpoint"], options={"close_timeout": 0.2})
    return training.train(folder, job)


def break_filesystem_operation(folder, job, nth, kill):
    """Kill the process at, or fail, the Nth filesystem operation of the second commit.

    Returns "unreached" if that commit and its rotation have fewer operations.
    """
    seen = []

    def strike(name):
        if armed and threading.current_thread().name == "traincore-checkpoint":
            seen.append(name)
            if len(seen) == nth:
                print("struck at", name, flush=True)
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(28, os.strerror(28))

    def audit(event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir"):
            strike(event)

    def watched(function):
        return lambda *arguments: strike(function.__name__) or function(*arguments)

    def trap(here, run):
        nonlocal armed
        if here == "batch" and run.step == 2:
            run.checkpoints()
            armed = True

    armed = False
    sys.addaudithook(audit)
    os.write, os.fsync = watched(os.write), watched(os.fsync)

    class Disarm:
        @traincore.hookimpl
        def on_checkpoint_saved(self, checkpoint):
            nonlocal armed
            armed = armed and checkpoint.step < 2

    job.plugins = {**job.plugins, "disarm": Disarm()}
    training.train(folder, job, trap)
    return "unreached" if len(seen) < nth else "survived"


def refusals_under_caps(folder):
    """Meet each limit with only 200 MiB more memory and 20 more seconds of CPU to do it in."""
    with traincore.Run(folder, plugins=["checkpoint"]) as run:
        list(run.train([0]))
    checkpoint = run.checkpoints()[0].path
    os.truncate(checkpoint / "manifest.json", 1 << 36)
    deep = []
    for _ in range(10_000):
        deep = [deep]

    def log(values):
        with traincore.Run(folder / "other", plugins=[]) as run:
            for each in values:
                run.log(each)

    attempts = [
        lambda: traincore.Run(folder, config="/dev/zero"),
        lambda: traincore.load(checkpoint),
        lambda: traincore.Run(folder / "deep", state={"d": {"deep": deep}}).__enter__(),
        lambda: log({f"step {n}": 0} for n in itertools.count()),
        lambda: traincore.Image(torch.zeros(1).expand(3, 100_000, 100_000)),
    ]
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + (200 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
    assert "..." in str(traincore.Run(folder, hparams={"deep": deep}).hparams)  # cut, not refused
    refusals = []
    for attempt in attempts:
        try:
            attempt()
        except traincore.TraincoreError as error:
            refusals.append(type(error).__name__)
    return refusals


def list_writes(folder, job):
    written = []

    def audit(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.append(arguments[0])
        elif event == "os.rename":
            written.extend(arguments[:2])

    def trap(here, run):
        if here == "entered":
            sys.addaudithook(audit)

    sys.dont_write_bytecode = True
    training.train(folder, job, trap)
    return [str(path) for path in written]
