"""What the core hands a sink, built with no run, for calling its hooks directly."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from traincore._history.sink_info import SinkInfo
from traincore._types.checkpoints import Checkpoint
from traincore._types.events import Event
from traincore._types.records import Media, Record, with_media

E = TypeVar("E", bound=Event)

_START = 1_767_225_600.0  # a fixed time, so that a sink's output can be compared whole


def make_record(
    values: Mapping[str, Any],
    *,
    step: int = 1,
    epoch: int = 0,
    phase: str = "train",
    number: int | None = None,
    time: float | None = None,
) -> Record:
    """A record of these numbers and media. By default its number and time follow its step."""
    media = {name: value for name, value in values.items() if isinstance(value, Media)}
    record = Record(
        number=max(step, 1) if number is None else number,
        step=step,
        epoch=epoch,
        time=_START + step if time is None else time,
        phase=phase,
        values=MappingProxyType(dict(values)),
    )
    return with_media(record, media) if media else record


def make_event(kind: type[E], **given: Any) -> E:
    """An event of this class, with plausible values in the fields that are not given."""
    step, epoch = given.get("step", 1), given.get("epoch", 0)
    usual = {
        "step": step,
        "epoch": epoch,
        "time": _START + step,
        "phase": "train",
        "batches": 0,
        "length": 10,
        "text": "an alert",
        "result": "verified",
        "checkpoint": Checkpoint(path=Path("checkpoints", f"step-{step}"), step=step, epoch=epoch),
    }
    return kind(**{f.name: usual[f.name] for f in fields(kind) if f.name in usual} | given)


def make_info(run_folder: str | os.PathLike[str], **given: Any) -> SinkInfo:
    """What `open_sink` gets in a new run. Makes the folders. Keywords set other fields."""
    run_folder = Path(run_folder).absolute()
    usual: dict[str, Any] = {
        "run_id": "test0001",
        "run_folder": run_folder,
        "folder": run_folder / "sinks" / "sink",
    }
    info = SinkInfo(**usual | given)
    info.folder.mkdir(parents=True, exist_ok=True)
    return info
