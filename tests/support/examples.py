"""Running a script of docs/examples in this process, which has already imported torch."""

import runpy
import signal
import sys
from itertools import count
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.pages import DOCS

EXAMPLES = DOCS / "examples"


def run_example(name, *arguments):
    """Returns the script's variables."""
    path, threads = str(EXAMPLES / name), torch.get_num_threads()
    try:
        with patch.object(sys, "argv", [path, *map(str, arguments)]):
            return runpy.run_path(path, run_name="__main__")
    finally:
        torch.set_num_threads(threads)


def preempt_example(step, name, *arguments):
    """The process gets SIGTERM in the middle of this step."""
    steps = count(1)

    def after_update(*_):
        if next(steps) == step:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(after_update):
        run_example(name, *arguments)
