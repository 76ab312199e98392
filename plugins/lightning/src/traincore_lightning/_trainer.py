"""The `Trainer` that a script imports in place of Lightning's."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ProgressBar

from traincore import Outcome, Run
from traincore_lightning import _checks as checks
from traincore_lightning._compat import TrainerWithFitContext, check_private_names, is_trial
from traincore_lightning._fit import Fit
from traincore_lightning._rehearsal import redirect_if_rehearsed

_DEFAULT_FOLDER = "lightning_logs/traincore"


class Trainer(TrainerWithFitContext):
    """Lightning's `Trainer`, whose `fit` is a traincore run in `default_root_dir`.

    Args:
        traincore: Arguments for the `Run`, such as `{"extra_plugins": ["tensorboard"]}`.
        **arguments: Lightning's own.
    """

    def __init__(self, *, traincore: Mapping[str, Any] | None = None, **arguments: Any) -> None:
        self._run_arguments = checks.checked_run_arguments(traincore)
        checks.check_strategy_name(arguments.get("strategy"))
        if arguments.get("enable_progress_bar") is None:  # the console plugin draws the bar
            callbacks = arguments.get("callbacks")
            callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
            arguments["enable_progress_bar"] = any(isinstance(it, ProgressBar) for it in callbacks)
        root = os.fspath(arguments.get("default_root_dir") or "")
        if root and "://" not in root:  # so that Lightning's paths begin as the run's folder does
            arguments["default_root_dir"] = Path(root).expanduser().resolve()
        super().__init__(**arguments)
        check_private_names(self)
        checks.check_trainer(self)
        folder = Path(self.default_root_dir)
        is_chosen = root or folder != Path.cwd()
        self._run_arguments.setdefault("folder", folder if is_chosen else folder / _DEFAULT_FOLDER)
        self._fit: Fit | None = None
        self.outcome: Outcome | None = None
        """How the latest `fit` in this process ended."""

    @property
    def run(self) -> Run | None:
        """The open run, from just before the sanity check until after `on_train_end`."""
        return self._fit.open_run if self._fit else None

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, but it goes on from the run's newest checkpoint if there is one."""
        checks.check_module(model)
        super().fit(model, *args, **kwargs)

    def save_checkpoint(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """As Lightning's. The run saves too, so that its checkpoint knows of this file."""
        super().save_checkpoint(filepath, *args, **kwargs)
        if self._fit is not None:
            self._fit.note_lightning_checkpoint(filepath)

    @contextmanager
    def _around_fit(self) -> Iterator[None]:
        if is_trial(self):
            yield
            return
        checks.check_callbacks(self)
        redirect_if_rehearsed(self, self._run_arguments)
        self._fit = fit = Fit(self, self._run_arguments)
        try:
            with warnings.catch_warnings(), fit.installed():
                if Path(self._run_arguments["folder"], "run.json").exists():
                    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
                yield
        finally:
            self._fit, self.outcome = None, fit.outcome
