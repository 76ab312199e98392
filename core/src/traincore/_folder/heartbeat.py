"""The small file in which a live attempt tells how far it is, and which outlasts a kill."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from traincore._utils.files import write_atomically

_FILE = ".step"


def write_heartbeat(folder: Path, attempt: int, step: int, fields: dict[str, Any]) -> None:
    with suppress(OSError):  # it only makes what is known of a live or killed attempt less precise
        data = json.dumps([attempt, step, fields]).encode()
        write_atomically(folder / _FILE, data, durable=False)


def remove_heartbeat(folder: Path) -> None:
    with suppress(OSError):
        (folder / _FILE).unlink()


def with_heartbeat(folder: Path, attempt: dict[str, Any]) -> dict[str, Any]:
    """An attempt's entry in `run.json`, with the step and the fields that it last left."""
    with suppress(OSError, ValueError, TypeError):
        number, step, *fields = json.loads((folder / _FILE).read_bytes())  # older ones have none
        if number == attempt.get("number") and not attempt.get("outcome"):
            return attempt | dict(*fields) | {"step": max(int(step), attempt.get("step", 0))}
    return attempt


def timestamp(seconds: float | None) -> str | None:
    """A time as `run.json` spells it."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def seconds_of(text: str | None) -> float | None:
    return None if text is None else datetime.fromisoformat(text).timestamp()
