"""Jobs for a `Child` whose standard error takes nothing more."""

import logging
import os
import termios
from contextlib import suppress

import traincore


def block_standard_error(kind):
    """Returns the other end."""
    reader, writer = os.pipe() if kind == "pipe" else os.openpty()
    if kind == "pipe":
        os.set_blocking(writer, False)
        with suppress(BlockingIOError):
            while True:
                os.write(writer, b"\n" * 4096)
        os.set_blocking(writer, True)
    else:
        termios.tcflow(writer, termios.TCOOFF)  # as Ctrl-S does
    os.dup2(writer, 2)
    return reader


def train_and_exit(folder, kind):
    """The training thread, a sink's thread and the run's end all warn."""

    class Failing:
        @traincore.hookimpl
        def write_records(self):
            raise OSError

    block_standard_error(kind)
    with traincore.Run(
        folder, plugins=["console", "checkpoint", Failing()], close_timeout=1
    ) as run:
        for _ in run.epochs(1):
            for _ in run.train(range(3)):
                run.log({"loss": 1})
                traincore.warn(f"at step {run.step}")
    logging.shutdown()  # an interpreter does this at its exit, and a `Child` does not


def warn_and_read_later():
    reader = os.fdopen(block_standard_error("pipe"))
    lines = filter(None, map(str.strip, reader))
    for number in range(3):
        traincore.warn(f"warning {number}")
    first = next(lines)
    traincore.warn("warning 3")
    return [first, *(next(lines) for _ in range(3))]
