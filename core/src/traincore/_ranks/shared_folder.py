"""Finding out whether every rank sees the run's folder."""

import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from traincore._ranks.base import SingleProcess

_PLACE = "the start of the run"


def ranks_without(folder: Path, ranks: SingleProcess) -> list[int]:
    """The ranks that do not see a file that rank 0 puts in the folder. It is removed again."""
    with ExitStack() as cleanup:
        name = ranks.broadcast(_PLACE, lambda: _make_probe(folder, cleanup))
        is_seen = ranks.exchange(_PLACE, name is None or _is_listed(folder / name))
    return [rank for rank, seen in enumerate(is_seen) if not seen]


def _make_probe(folder: Path, cleanup: ExitStack) -> str | None:
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        for missing in reversed([each for each in probe.parents if not each.exists()]):
            missing.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, missing)
        probe.touch()
    except OSError:  # opening the folder fails next, and says why
        return None
    cleanup.callback(probe.unlink, missing_ok=True)
    return probe.name


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _is_listed(probe: Path) -> bool:
    # Opening a directory makes an NFS client drop what it has cached of the names in it.
    for each in reversed(probe.parents):
        with suppress(OSError):
            os.scandir(each).close()
    return os.path.exists(probe)  # noqa: PTH110 (`Path.exists` raises without permission)
