"""What the plugin reports to the command: one file of messages, to which all ranks append."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self


class Variable(NamedTuple):
    """A variable of the script, or a part of one."""

    file: str
    function: str
    name: str
    path: str = ""
    """What leads from the variable to the part, such as `.rows[0]`."""

    @property
    def key(self) -> str:
        return "\0".join(self)

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls(*key.split("\0"))


class VariableValue(NamedTuple):
    """A summary of a variable, which is equal in two starts if the variable is."""

    kind: str
    """`number`, `tensor`, `generator`, `iterator`, `object` or `other`.

    An object with `load_state_dict` is `stateful`, and an entry of the run's state is `saved`.
    """
    text: str
    checksum: str = ""


@dataclass(frozen=True, kw_only=True)
class Message:
    """The base of all messages."""

    run: str = ""
    """The name of the run's scratch folder."""
    rank: int = 0


@dataclass(frozen=True, kw_only=True)
class Opened(Message):
    """A run was entered."""

    folder: str
    """The folder that the script asked for."""
    step: int
    has_store: bool
    is_resumed: bool


@dataclass(frozen=True, kw_only=True)
class Point(Message):
    """A place in the script that every start should pass with the same state."""

    kind: Literal["step", "evaluation", "epoch", "end"]
    key: str
    """Names the same place in every start."""
    step: int
    epoch: int
    batches: int = 0
    """For a step, how many batches of its pass are done at its end."""
    state: dict[str, str] = field(default_factory=dict)
    """A checksum of each part of the state. An evaluation has none."""
    is_on_cpu: bool = True
    frames: list[tuple[str, str, int]] = field(default_factory=list)
    """The file, function and line of each of the script's frames, innermost first."""
    variables: dict[str, VariableValue | None] = field(default_factory=dict)
    """The variables that changed since the previous point, or None for those that are gone.

    For a step or an evaluation they are taken as it begins.
    """
    locals_after: dict[str, VariableValue] = field(default_factory=dict)
    """The frames' own variables after a step's first batch, when the loop has set its targets."""
    batch: str = ""
    """A checksum of the step's first batch."""
    generators: dict[str, str] = field(default_factory=dict)
    """A checksum of each global generator, taken with `variables`."""


@dataclass(frozen=True, kw_only=True)
class Closed(Message):
    """A run was left."""

    has_failed: bool
    was_cut: bool
    """It was stopped at the limit on steps."""


@dataclass(frozen=True, kw_only=True)
class StepReached(Message):
    """An evaluation moved on."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Note(Message):
    """Something that the report should mention."""

    text: str


@dataclass(frozen=True, kw_only=True)
class ReadyForKill(Message):
    """The checkpoint is committed, and the script waits at the place of the kill."""


@dataclass(frozen=True, kw_only=True)
class Redacted(Message):
    """The lines of the script's output that hold secrets which only the script knows."""

    lines: list[tuple[int, str]]
    """Each one's index, and its text with the secrets hidden."""


def append(path: str, message: Message) -> None:
    """One write in append mode, so that the ranks' lines do not mix."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{json.dumps([type(message).__name__, vars(message)])}\n".encode())
    finally:
        os.close(descriptor)


def output_lines(path: Path) -> list[str]:
    """The script's output, split as `Redacted` counts it."""
    return path.read_text(errors="replace").splitlines()


class TraceReader:
    """Reads the messages while they are being written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[Message]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().rpartition(b"\n")[0]
        self._offset += len(whole_lines) + bool(whole_lines)
        return [_decode(*json.loads(line)) for line in whole_lines.splitlines()]


def _decode(name: str, fields: dict[str, Any]) -> Message:
    for key in fields.keys() & {"variables", "locals_after"}:
        fields[key] = {path: value and VariableValue(*value) for path, value in fields[key].items()}
    return next(kind for kind in Message.__subclasses__() if kind.__name__ == name)(**fields)
