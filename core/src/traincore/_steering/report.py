"""`traincore.report`: adding another process's result to a run's history."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from traincore._checkpointing.load import store_for
from traincore._folder.heartbeat import with_heartbeat
from traincore._folder.inbox import Inbox
from traincore._folder.run_file import FolderInUseError, has_writer, lock_run, read_run
from traincore._history import reports
from traincore._history.bisection import first_from_step
from traincore._history.lineage import latest_attempt, lineage
from traincore._run.settings import check_count
from traincore._sinks.dispatcher import TICK
from traincore._steering.copies import update_copies
from traincore._steering.live import PAUSE, TIME_TO_CLOSE
from traincore._types.errors import ConfigError, LogError
from traincore._types.names import is_evaluation
from traincore._utils.messages import warn
from traincore._values.numbers import MAX_NAMES, check_name, resolve, take_number

_TIME_TO_SHOW_STEP = 5 * TICK  # a live run shows its step at each tick


def report(
    folder: str | os.PathLike[str], values: Mapping[str, object], *, step: int, name: str = "report"
) -> None:
    """Add a result for a step to the history of a run, live or not, from any process.

    A live run writes it at its next boundary, and this does not wait for that. It stays in the
    history until the run goes back to before `step`.

    Args:
        folder: The run's folder.
        values: Numbers or one-element tensors, by name.
        step: The step that they describe, which the run must have reached.
        name: The record's phase. A value `score` under `bench` is the metric `bench/score`.
    """
    path, step = Path(folder).expanduser().absolute(), check_count("step", step, 0)
    numbers = _numbers(values)
    check_name(name, "A report's name")
    if not is_evaluation(name) or "/" in name:
        raise ConfigError(
            f"A report cannot be named {name!r}. Choose a name with no slash, other than train, "
            "epoch and run, such as 'bench'."
        )
    reports.post(path, reports.Report(step, _epoch_of(path, step), time.time(), name, numbers))
    deadline = time.monotonic() + TIME_TO_CLOSE
    while not _reads_its_inbox(path):
        with suppress(FolderInUseError):  # an attempt is starting or ending
            _write_now(path)
            return
        if time.monotonic() > deadline:
            warn(f"{path} stays locked, so the report joins its history at the next start.")
            return


def _numbers(values: Mapping[str, object]) -> dict[str, float]:
    if not isinstance(values, Mapping) or not 0 < len(values) <= MAX_NAMES:
        raise LogError(
            f"report takes a mapping of 1 to {MAX_NAMES:,} numbers, such as {{'score': 0.5}}."
        )
    numbers = {}
    for name, value in values.items():
        check_name(name)
        try:
            numbers[name] = resolve(take_number(name, value))
        except LogError:
            raise LogError(
                f"Cannot report {name!r}: it is a {type(value).__name__} that is not one real "
                "number. A report takes numbers and one-element tensors, and no media."
            ) from None
    return numbers


def _epoch_of(folder: Path, step: int) -> int:
    """Raises `ConfigError` if the run has not reached the step."""
    deadline = time.monotonic() + _TIME_TO_SHOW_STEP
    while True:
        run, listed = read_run(folder), reports.entered(folder)
        record = first_from_step(
            folder,
            lineage(folder, latest_attempt(folder)),
            step,
            lambda each: reports.key_of(each) not in listed,  # noqa: B023 (called at once)
        )
        latest = max(
            [*run.attempts, *run.rewinds], key=lambda each: each["number"], default=run.parent or {}
        )
        reached = max(with_heartbeat(folder, latest).get("step") or 0, record.step if record else 0)
        is_live = run.status == "running"
        if step <= reached + is_live:  # with the step that is under way
            return record.epoch if record else 0
        if not is_live or time.monotonic() > deadline:
            raise ConfigError(
                f"The run in {folder} is at step {reached}, so it takes no report for step {step}."
            )
        time.sleep(PAUSE)


def _reads_its_inbox(folder: Path) -> bool:
    attempts = read_run(folder).attempts
    return bool(attempts) and Inbox(folder).is_open(attempts[-1]["number"]) and has_writer(folder)


def _write_now(folder: Path) -> None:
    store = None
    with suppress(ConfigError):  # a store that is not installed here publishes at the next start
        store = store_for(folder, None)
    with lock_run(folder, brief=True):
        Inbox(folder).close()  # a killed attempt leaves it open
        reports.write_waiting(folder)
        update_copies(folder, store)
