"""A run that keeps its folder busy, for the tests of what reads beside it."""

from itertools import count
from pathlib import Path

import traincore

STEPS_PER_ATTEMPT = 5


def write_until(folder, stop_file):
    """Log `loss` equal to the step, and save and rotate at each. Resume every few steps."""
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 1}, "csv": {}}
    for max_steps in count(STEPS_PER_ATTEMPT, STEPS_PER_ATTEMPT):
        with traincore.Run(
            folder, state={"notes": {}}, plugins=plugins, max_steps=max_steps
        ) as run:
            for _ in run.epochs(1_000_000):
                for _ in run.train(range(3)):
                    run.log({"loss": run.step})
        if Path(stop_file).exists():
            break
