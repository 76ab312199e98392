"""A real training run that takes a fraction of a second."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from traincore._history.reader import history
from traincore._plugins.loader import PluginChoice, load_plugins
from traincore._types.errors import ConfigError
from traincore._types.events import Outcome
from traincore._types.records import Record
from traincore.testing._environment import environment

if TYPE_CHECKING:
    from traincore._run.run import Run

Ending = Literal["completed", "stopped", "interrupted", "failed"]

LAST_STEP_IF_CUT = 11
_CHECKPOINT_EVERY = 4


@dataclass(frozen=True, kw_only=True)
class Trained:
    """What `train` leaves behind."""

    run: Run
    """The closed run, for its `folder`, `plugins`, `metrics` and so on."""
    outcome: Outcome
    """How the run ended."""
    records: list[Record]
    """The whole history, from the journal."""
    weights: dict[str, list[float]]
    """The model's parameters as plain numbers, so that `==` compares them exactly."""


class _PlannedError(Exception):
    """Makes the run fail when the test asks for that."""


class _PlannedInterrupt(KeyboardInterrupt):
    """Interrupts the run when the test asks for that."""


def train(
    folder: str | os.PathLike[str],
    plugins: PluginChoice = (),
    *,
    epochs: int = 3,
    ending: Ending = "completed",
    hparams: object = None,
    each_step: Callable[[Run], object] | None = None,
) -> Trained:
    """Train a tiny classifier, or resume it if the folder holds an earlier call's run.

    An epoch has five steps and an evaluation. The run logs `train/loss`, `val/loss` and
    `val/accuracy`, puts `logits` and `targets` in `run.outputs`, and saves every fourth step: to
    memory, unless a store is among the plugins. It gives the same numbers each time, and leaves
    the global generators alone. Any plugin's error is raised, a sink's too.

    Args:
        folder: The run's folder.
        plugins: As for `Run`. `TRAINCORE_PLUGINS`, `_DISABLE` and `_CONFIG` are ignored.
        epochs: How many to train in all.
        ending: The outcome to cause. All but `completed` come in step 11, and raise nothing.
        hparams: As for `Run`.
        each_step: Called inside each step, with the run, to log or to request more.
    """
    from traincore._run.run import Run
    from traincore.testing._job import Job

    if ending not in get_args(Ending):
        raise ConfigError(f"ending is {ending!r}. Choose among: {', '.join(get_args(Ending))}.")
    job = Job()
    # A developer's own settings must not send a test's run to their real dashboards.
    with environment(TRAINCORE_PLUGINS=None, TRAINCORE_DISABLE=None, TRAINCORE_CONFIG=None):
        run = Run(
            folder, state=job.state, hparams=hparams, plugins=_with_store(plugins), strict=True
        )
    with _raising_closing_errors(), suppress(_PlannedError, _PlannedInterrupt), run:
        for _ in run.epochs(epochs):
            for batch in run.train(job.train_batches):
                job.step(run, batch)
                if each_step is not None:
                    each_step(run)
                if run.step % _CHECKPOINT_EVERY == 0:
                    run.request_checkpoint()
                if run.step == LAST_STEP_IF_CUT:
                    _end_with(ending, run)
            job.evaluate(run, run.evaluate(job.val_batches))
    assert run.outcome is not None
    weights = {name: p.flatten().tolist() for name, p in job.model.named_parameters()}
    return Trained(run=run, outcome=run.outcome, records=list(history(run.folder)), weights=weights)


def _end_with(ending: Ending, run: Run) -> None:
    if ending == "stopped":
        run.request_stop("the test asked for a stop")
    elif ending == "interrupted":
        raise _PlannedInterrupt
    elif ending == "failed":
        raise _PlannedError("the test asked for a failure")


def _with_store(plugins: PluginChoice) -> PluginChoice:
    from traincore.testing._memory_store import MemoryStore

    manager = load_plugins(plugins)
    if manager.store is not None:
        return plugins
    return {plugin.name: plugin.instance for plugin in manager.named} | {
        "memory-store": MemoryStore()
    }


@contextmanager
def _raising_closing_errors() -> Iterator[None]:
    """A run that has failed only warns of later errors, so as to keep the user's exception."""
    errors: list[BaseException] = []

    def note(message: logging.LogRecord) -> bool:
        if "while closing the run" in message.getMessage() and (error := sys.exception()):
            errors.append(error)
        return True

    logger = logging.getLogger("traincore")
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
    if errors:
        raise errors[0]
