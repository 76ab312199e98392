"""A run's folder: `run.json`, and the lock that keeps it to one writer."""

import errno
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from traincore._types.errors import ConfigError, HistoryError
from traincore._utils.files import write_atomically
from traincore._utils.messages import warn

RUN_FILE = "run.json"
FORMAT_VERSION = 2
# The fields that make it format 2, which the first release refuses.
_FEATURES = {"rewinds", "parent"}
_LOCK_FILE = ".lock"
_BRIEF_LOCK_FILE = ".brief-lock"
_LOCK_TIMEOUT = 0.3  # seconds: longer than a reader's probe, or a killed writer's exit

_held_locks: set[int] = set()


class FolderInUseError(ConfigError):
    """Another live process holds the folder's lock."""


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The contents of `run.json`."""

    id: str
    """The same in every attempt."""
    status: str
    """`running`, the last attempt's outcome, or `killed` if its process died without one."""
    hparams: dict[str, Any] = field(default_factory=dict)
    """Those of the latest attempt that trained, with secrets hidden."""
    store: str | None = None
    """The name of the plugin that wrote the checkpoints."""
    attempts: list[dict[str, Any]] = field(default_factory=list)
    """One for each start, oldest first, with the fields that docs/run-folder.md lists."""
    rewinds: list[dict[str, Any]] = field(default_factory=list)
    """One for each rewind, oldest first, likewise."""
    parent: dict[str, Any] | None = None
    """For a fork: the run and the step that it was made from."""


def read_run(path: str | os.PathLike[str]) -> RunInfo:
    """Read the `run.json` of a run's folder, during the run too. Changes nothing."""
    folder = Path(path)
    info = read_run_file(folder)
    if info is None:
        raise ConfigError(f"{folder} is not a run's folder: it has no {RUN_FILE}.")
    if info.status == "running" and not has_writer(folder):
        # It may have ended just now, and another attempt may even have started.
        attempts, info = len(info.attempts), read_run_file(folder) or info
        if info.status == "running" and len(info.attempts) == attempts:
            return replace(info, status="killed")
    return info


def read_run_file(folder: Path) -> RunInfo | None:
    file = folder / RUN_FILE
    try:
        data = json.loads(file.read_bytes())
        version, features = data["format_version"], set(data.get("features", ()))
        if version > (FORMAT_VERSION if features and features <= _FEATURES else 1):
            raise HistoryError(
                f"{file} has format version {version}, and this traincore reads up to "
                f"{FORMAT_VERSION}, with {' and '.join(sorted(_FEATURES))}. Upgrade traincore."
            )
        return RunInfo(
            id=str(data["id"]),
            status=str(data["status"]),
            hparams=dict(data["hparams"]),
            store=data["store"],
            attempts=[dict(attempt) for attempt in data["attempts"]],
            rewinds=[_going_back(each, "number") for each in data.get("rewinds", ())],
            parent=_going_back(data["parent"], "attempt") if "parent" in data else None,
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise HistoryError(
            f"{file} cannot be read ({error!r}). Restore it, or move it away: "
            "the next start writes a new one and resumes from the checkpoints."
        ) from error


def _going_back(entry: dict[str, Any], number: str) -> dict[str, Any]:
    for name in (number, "step", "skip_batches"):
        if type(entry[name]) is not int or not 0 <= entry[name] < 2**63:
            raise ValueError(f"{name} is no count")
    return entry


def write_run_file(folder: Path, info: RunInfo) -> None:
    fields = {name: each for name, each in asdict(info).items() if each or name not in _FEATURES}
    features = sorted(_FEATURES & fields.keys())
    version = {"format_version": FORMAT_VERSION, "features": features} if features else {}
    text = json.dumps({"format_version": 1, **version, **fields}, indent=2)
    try:
        write_atomically(folder / RUN_FILE, f"{text}\n".encode())
    except OSError as error:
        raise HistoryError(f"Cannot write {folder / RUN_FILE}: {error}.") from error


@contextmanager
def lock_run(path: str | os.PathLike[str], *, brief: bool = False) -> Iterator[None]:
    """Be the only writer of a run's folder. Raises `ConfigError` if a live process is.

    The kernel drops the lock when its process dies, however that happens. `brief` promises a short
    change: a start of the run, or another writer, then waits for it and is not refused.
    """
    folder = Path(path)
    with (
        _locked(folder, _BRIEF_LOCK_FILE, is_patient=True) if brief else nullcontext(),
        _locked(folder, _LOCK_FILE, is_patient=not brief),
    ):
        yield


@contextmanager
def _locked(folder: Path, name: str, *, is_patient: bool) -> Iterator[None]:
    try:
        descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}. Choose another folder.") from error
    _held_locks.add(descriptor)
    try:
        _acquire(descriptor, folder, is_patient)
        yield
    finally:
        if descriptor in _held_locks:
            _held_locks.remove(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int, folder: Path, is_patient: bool) -> None:
    """A patient caller waits for as long as a brief change takes."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                warn(f"{folder} cannot be locked ({error}). Start only one process at a time.")
                return
            if is_patient and _is_locked(folder / _BRIEF_LOCK_FILE):
                deadline = time.monotonic() + _LOCK_TIMEOUT
            elif time.monotonic() > deadline:
                raise FolderInUseError(
                    f"{folder} is being written by {_writer_of(folder)}. "
                    "Wait for it, stop it, or choose another folder."
                ) from None
            time.sleep(0.02)
        else:
            return


def _writer_of(folder: Path) -> str:
    with suppress(HistoryError, LookupError):
        if (info := read_run_file(folder)) and info.status == "running":
            attempt = info.attempts[-1]
            return f"another live process (pid {attempt['pid']} on {attempt['host']})"
    return "another live process"


def this_process() -> dict[str, Any]:
    return {"pid": os.getpid(), "host": socket.gethostname()}


def has_writer(folder: Path) -> bool:
    return _is_locked(folder / _LOCK_FILE)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # the lock is held, or this filesystem cannot tell
        return True
    return False


def _close_locks_in_child() -> None:
    # A loader's worker can outlive a killed parent, and its copy would keep the lock held.
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_close_locks_in_child)
