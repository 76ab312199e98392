"""Running the functions of `transformers_jobs` in processes forked from one that has imported it.

That import takes seconds, so it has a fork server of its own, and the tests' process is spared it.
"""

import multiprocessing
import os
from importlib import import_module
from multiprocessing.forkserver import ForkServer
from unittest.mock import patch

from support.processes import Child

_server = ForkServer()
_server.set_forkserver_preload(
    [
        *("peft", "traincore_transformers", "traincore._run.run", "traincore_checkpoint._plugin"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "t5")),
    ]
)


def _call(name, arguments, keywords):
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    return getattr(import_module("support.transformers_jobs"), name)(*arguments, **keywords)


def start_job(name, *arguments, **keywords):
    with (
        patch("multiprocessing.forkserver.connect_to_new_process", _server.connect_to_new_process),
        patch.dict(os.environ, HF_HUB_OFFLINE="1"),
    ):
        return Child(_call, name, arguments, keywords)


def run_job(name, *arguments, **keywords):
    with start_job(name, *arguments, **keywords) as child:
        return child.wait()
