"""A step's fingerprint, and the file in which an attempt keeps its fingerprints."""

import base64
import json
import marshal
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from traincore._resume_check.weights import WeightSample, parameter_groups
from traincore._state.devices import is_named_by_index
from traincore._state.registry import StateRegistry

FOLDER = "fingerprints"
_VALUES_KEPT = 16
_ROTATE_AT_BYTES = 1 << 20


@dataclass(kw_only=True)
class Fingerprint:
    """What one rank saw in one step, as JSON values."""

    step: int
    rank: int
    group_size: int = 1
    batch: int | None = None
    """A checksum of the step's first batch."""
    generators: dict[str, int]
    """A checksum of each generator's state at the step's end."""
    rates: dict[str, list[float]]
    """Each optimizer's learning rates."""
    weights: dict[str, int] = field(default_factory=dict)
    """A checksum of the sample of each chosen tensor."""
    values: dict[str, str] = field(default_factory=dict)
    """The start of each sample, as base64 of float64, which tells how large a difference is."""
    epsilon: float = 0.0
    is_deterministic: bool = True
    """Whether the kernels give the same bits each time."""

    def add_weights(self, sample: WeightSample) -> None:
        for name, values in sample.values().items():
            self.weights[name] = zlib.crc32(values.data)
            self.values[name] = base64.b64encode(values[:_VALUES_KEPT].data).decode()
        self.epsilon = sample.epsilon

    def values_of(self, name: str) -> NDArray[np.float64]:
        return np.frombuffer(base64.b64decode(self.values[name]), np.float64)


def generator_checksums(registry: StateRegistry) -> dict[str, int]:
    # Version 2 of marshal writes equal values alike, whichever of their parts are one object.
    states = registry.capture_generators()
    return {
        name: zlib.crc32(marshal.dumps(state, 2))
        for name, state in states.items()
        if not is_named_by_index(name)  # a resume may be on another device
    }


def learning_rates(state: Mapping[str, Any]) -> dict[str, list[float]]:
    """Those that are plain numbers. Reading a tensor could wait for its device."""
    return {
        entry: [float(g["lr"]) for g in groups if isinstance(g.get("lr"), int | float)]
        for entry, thing in state.items()
        if (groups := parameter_groups(thing))
    }


class FingerprintFile:
    """One attempt's fingerprints as JSON lines. A line survives a kill, but is never synced.

    Failures are ignored: without the file, the next resume is only `unchecked`.
    """

    def __init__(self, run_folder: Path, attempt: int) -> None:
        self._attempt = attempt
        self._path = run_folder / FOLDER / f"attempt-{attempt:04d}.jsonl"
        self._older = self._path.with_suffix(".older.jsonl")
        self._file: BinaryIO | None = None

    def append(self, fingerprint: Fingerprint) -> None:
        with suppress(OSError):
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                self._file = self._path.open("ab", buffering=0)
            self._file.write(f"{json.dumps(vars(fingerprint))}\n".encode())

    def rotate(self) -> None:
        """Bound the size. Call at a save: the lines since the save before it stay readable."""
        if self._file is not None and self._file.tell() > _ROTATE_AT_BYTES:
            self.close()
            with suppress(OSError):
                self._path.replace(self._older)

    def read(self) -> list[Fingerprint]:
        fingerprints = []
        for path in (self._older, self._path):
            with suppress(OSError):
                for line in path.read_bytes().splitlines():
                    with suppress(ValueError, TypeError):  # a torn line
                        fingerprints.append(Fingerprint(**json.loads(line)))
        return fingerprints

    def delete_earlier_attempts(self) -> None:
        for path in self._path.parent.glob("attempt-*.jsonl"):
            if (name := re.match(r"attempt-(\d+)\.", path.name)) and int(name[1]) < self._attempt:
                with suppress(OSError):
                    path.unlink()

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._file = None
