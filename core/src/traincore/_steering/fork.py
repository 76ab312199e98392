"""`traincore.fork`: making a new run out of one checkpoint of another, and its history.

The new run is made under a hidden name and renamed when it is whole. The parent is only read.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from traincore._folder.heartbeat import timestamp
from traincore._folder.rewinds import plugins_of, skips_of
from traincore._folder.run_file import RunInfo, lock_run, read_run, write_run_file
from traincore._history import reports
from traincore._history.lineage import ENDLESS
from traincore._history.reader import JournalReader
from traincore._history.writer import JournalWriter
from traincore._run.settings import check_count
from traincore._steering.copies import update_copies
from traincore._steering.saved_step import SavedStep, find_saved_step, store_with
from traincore._types.errors import ConfigError
from traincore._utils.files import sync_folder


def fork(
    folder: str | os.PathLike[str],
    new_folder: str | os.PathLike[str],
    at_step: int,
    *,
    store: object = None,
) -> RunInfo:
    """Make a run with a new id from a checkpoint of another, with its history up to there.

    The parent may be live. It is not changed, and may be deleted afterwards.

    Args:
        folder: The parent's folder.
        new_folder: The new run's. It must be empty, or not exist.
        at_step: The checkpoint's step, from which the new run's first start goes on.
        store: As for `load`.
    """
    parent, new = Path(folder).expanduser().absolute(), Path(new_folder).expanduser().resolve()
    step, run = check_count("at_step", at_step, 0), read_run(parent)
    _check_destination(new, parent)
    hooks = store_with("fork_checkpoint", parent, store)
    saved = find_saved_step(parent, run, hooks, step)
    info = RunInfo(
        id=uuid.uuid4().hex[:16],
        status="stopped",
        hparams=dict(saved.point.snapshot.hparams),
        store=run.store,
        parent={
            "id": run.id,
            "folder": str(parent),
            "time": timestamp(time.time()),
            "step": step,
            "checkpoint": saved.point.checkpoint.path.name,
            "attempt": saved.point.attempt,
            "skip_batches": skips_of(run).get(step, 0),
            "plugins": plugins_of(run),
        },
    )
    with _appearing_whole(new) as partial:
        hooks.fork_checkpoint(checkpoint=saved.point.checkpoint, folder=partial, run_id=info.id)
        _copy_history(parent, partial, saved)
        write_run_file(partial, info)
    with lock_run(new, brief=True):
        update_copies(new, store=None)
    return info


def _check_destination(new: Path, parent: Path) -> None:
    if new.is_relative_to(parent.resolve()):
        raise ConfigError(f"{new} is inside the parent run. Choose a folder outside it.")
    if new.exists() and (not new.is_dir() or any(new.iterdir())):
        raise ConfigError(f"{new} is not an empty folder. Choose another for the new run.")


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    partial = folder.with_name(f".{folder.name}.forking")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with lock_run(partial):
            try:
                shutil.rmtree(made := partial / "run", ignore_errors=True)  # from a killed fork
                made.mkdir()
                yield made
                made.rename(folder)
                sync_folder(folder.parent)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the run {folder}: {error}. Choose another.") from error


def _copy_history(parent: Path, new: Path, saved: SavedStep) -> None:
    """Into one journal, of the attempt that saved the checkpoint, which names it by its number."""
    snapshot, reader = saved.point.snapshot, JournalReader(parent, saved.kept)
    last = snapshot.internal["last_record"]
    # The inbox comes first, because a live parent moves reports from there to its history.
    waiting = [each for each in reports.in_inbox(parent).values() if each.step <= snapshot.step]
    with closing(JournalWriter(new, saved.point.attempt, [])) as journal:
        for rows in reader.read_packed(0, last):
            journal.append(rows.batch())
        journal.sync()
    reports.copy_list(parent, new, saved.point.attempt)
    # What starts that only evaluated have logged since then is kept as reports are.
    later = map(reports.Report.of, reader.read(last, ENDLESS))
    for report in (*later, *reports.cut_off(parent, saved.kept, snapshot.step), *waiting):
        reports.post(new, report)
    reports.write_waiting(new)
