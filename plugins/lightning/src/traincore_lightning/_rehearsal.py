"""Keeping Lightning's own outputs out of the real folder under `traincore check-resume`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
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
    trainer.loggers = [_scratch_logger(logger, scratch) for logger in trainer.loggers]
    for index, callback in enumerate(model_checkpoints(trainer)):
        callback.dirpath = str(scratch / f"lightning-checkpoints-{index}")


def _scratch_logger(logger: Logger, scratch: Path) -> Logger:
    """Only these two are known to write nowhere but in a folder."""
    for kind in (CSVLogger, TensorBoardLogger):
        if isinstance(logger, kind):
            return kind(scratch, version=0)
    return DummyLogger()
