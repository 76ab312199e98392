"""Keeping Lightning's own outputs out of the real folder under `traincore check-resume`."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from traincore import Run
from traincore_lightning._checkpoint_files import model_checkpoints
from traincore_lightning._compat import set_root_folder


def redirect_if_rehearsed(trainer: Trainer, run_arguments: Mapping[str, Any]) -> None:
    """Lightning makes its folders before the run can be made, so this asks a run of its own."""
    if "check-resume" not in os.environ.get("TRAINCORE_PLUGINS", ""):
        return
    scratch = Run(run_arguments["folder"], plugins=[], local=True).folder.resolve()
    set_root_folder(trainer, str(scratch))
    trainer.loggers = [
        type(it)(scratch, version=0)
        if type(it) in (CSVLogger, TensorBoardLogger)
        else DummyLogger()  # type: ignore[call-arg]
        for it in trainer.loggers
    ]
    for index, callback in enumerate(model_checkpoints(trainer)):
        callback.dirpath = str(scratch / f"lightning-checkpoints-{index}")
