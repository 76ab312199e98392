"""`manifest.json`: the description of a checkpoint, with its files' sizes and checksums."""

import json
import math
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._retention import EarlierRules, PermanentRule, RetentionPolicy

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 2
FEATURES = frozenset({"rank-files", "shared-tensors", "skipped-tensors", "tensor-subclasses"})
"""What a checkpoint may hold that format 1 cannot. One that holds none is written as format 1."""
MAX_SIZE = 16 << 20
MAX_NESTING = 64
SHARED_PREFIX = "traincore.frozen-"
"""Starts the name of each file that several checkpoints have in common."""
SUMMARY_PREFIX = b'{\n "summary": '
_BULKY = 16 << 10  # bytes, besides the list of files
_BYTES_PER_FILE = 100
_PLAIN_PATH = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class FileChecksum:
    """The size and the hash that a file must have."""

    size: int
    xxh3_64: str


FileWriters = Mapping[str, Callable[[Path], FileChecksum]]
"""For each file's name, a function that writes the file to the given path."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `manifest.json`."""

    name: str
    """The folder's name when it was committed. A copy under another name is never rotated."""
    run_id: str
    step: int
    epoch: int
    ends_epoch: bool
    time: float
    metrics: Mapping[str, float]
    scores: Mapping[str, float]
    """The metrics that were measured on exactly these weights."""
    hparams: Mapping[str, Any]
    policy: RetentionPolicy
    state: Mapping[str, str]
    """The file that holds each entry of the user's state."""
    files: Mapping[str, FileChecksum]
    # The first release neither writes nor reads the fields below. They are stored only when set.
    finite: bool | None = None
    """Whether the parameters are finite. None if the release that wrote this did not check."""
    allowed_infinities: Mapping[str, int] = field(default_factory=dict)
    """For each entry, the number of infinite parameter values in its first checkpoint."""
    earlier_rules: EarlierRules = field(default_factory=dict)
    """What earlier starts with other options kept for good."""
    last_restart: int = 0
    """The number of the last attempt with `resume="restart"` before this save, or 0."""
    last_rewind: int = 0
    """The number of the last rewind before this save, or 0."""
    features: frozenset[str] = frozenset()
    """The `FEATURES` that a reader must know. Any of them makes this format 2."""
    scores_left_out: int | None = None
    """Set only in a `summary`: the number of scores that it lacks."""
    stored_size: int = field(default=0, compare=False)
    """The size of `manifest.json`, once it has been written. It is no field of that file."""

    @cached_property
    def size(self) -> int:
        return self.stored_size + sum(file.size for file in self.files.values())

    @property
    def shared_files(self) -> dict[str, FileChecksum]:
        return {name: file for name, file in self.files.items() if name.startswith(SHARED_PREFIX)}

    @property
    def is_summary(self) -> bool:
        return self.scores_left_out is not None

    @property
    def monitors(self) -> set[str]:
        """The metrics by which this checkpoint's rules rank it and the older ones."""
        names = self.policy.monitor, *(rule.monitor for rule in self.earlier_rules)
        return set(filter(None, names))

    def has_scores_for(self, monitors: Set[str]) -> bool:
        """Whether `scores` tells the truth about these metrics."""
        return not self.scores_left_out or monitors <= self.monitors | self.scores.keys()

    def summary(self, monitors: Set[str] = frozenset()) -> Self:
        """What rotation needs: no metrics or hparams, and only the scores that a rule ranks by.

        `monitors` are those of later rules. A manifest that is not bulky is its own summary.
        """
        if self.is_summary or self.stored_size < _BULKY + _BYTES_PER_FILE * len(self.files):
            return self
        ranked_by = sorted({*monitors, *self.monitors})
        scores = {name: self.scores[name] for name in ranked_by if name in self.scores}
        left_out = len(self.scores) - len(scores)
        return replace(self, metrics={}, hparams={}, scores=scores, scores_left_out=left_out)

    def to_bytes(self) -> bytes:
        assert not self.is_summary
        fields = self._to_fields()
        body = json.dumps(fields, indent=1).encode()[1:-2]  # without its braces
        start = b"{"
        if (summary := replace(self, stored_size=len(body)).summary()).is_summary:
            brief = summary._to_fields()
            fields["summary"] = brief | {"checksum": _checksum(brief)}
            start = SUMMARY_PREFIX + json.dumps(fields["summary"]).encode() + b","
        data = start + body + f',\n "checksum": "{_checksum(fields)}"\n}}\n'.encode()
        if len(data) > MAX_SIZE:
            raise CheckpointError(
                f"A manifest may have {MAX_SIZE:,} bytes. Move bulky hparams into state."
            )
        return data

    def _to_fields(self) -> dict[str, Any]:
        # `dataclasses.asdict` would copy every metric.
        fields = {"format_version": FORMAT_VERSION if self.features else 1, **vars(self)}
        fields |= {
            "metrics": json_numbers(self.metrics),
            "scores": json_numbers(self.scores),
            "policy": vars(self.policy),
            "files": {name: vars(file) for name, file in self.files.items()},
            "earlier_rules": [
                {**vars(rule), "last_step": step} for rule, step in self.earlier_rules.items()
            ],
            "features": sorted(self.features),
        }
        unset = [name for name in ("finite", "scores_left_out") if fields[name] is None]
        optional = "allowed_infinities", "earlier_rules", "last_restart", "last_rewind", "features"
        for name in (*unset, *(name for name in optional if not fields[name]), "stored_size"):
            del fields[name]
        fields.pop("size", None)
        return fields


def json_numbers(numbers: Mapping[str, float]) -> dict[str, float | str]:
    """Strict JSON has no NaN or infinities, so they become text."""
    return {name: n if math.isfinite(n) else str(n) for name, n in numbers.items()}


def parse_manifest(data: bytes, source: object) -> Manifest:
    try:
        if len(data) > MAX_SIZE:
            raise ValueError(f"it is over {MAX_SIZE:,} bytes")
        fields = json.loads(data)
        checksum = fields.pop("checksum", None)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{source} has format version {version}, and this core-plugin-checkpoint reads up "
                f"to {FORMAT_VERSION}. Upgrade it."
            )
        _check_nesting(fields)
        if checksum != _checksum(fields):
            raise ValueError("its checksum is wrong")
        if unknown := sorted(set(fields.get("features", ())) - FEATURES):
            raise CheckpointError(
                f"{source} needs {', '.join(unknown)[:200]}, which this core-plugin-checkpoint "
                "does not know. Upgrade it."
            )
        return _from_fields(fields, len(data))
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as e:
        raise DamagedCheckpointError(f"{source} is damaged: {e}.") from e


def _check_nesting(fields: object) -> None:
    level = [fields]
    for _ in range(MAX_NESTING + 1):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
        if not level:
            return
    raise ValueError(f"it nests deeper than {MAX_NESTING}")


def _checksum(fields: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _from_fields(fields: Mapping[str, Any], size: int) -> Manifest:
    files = {
        name: FileChecksum(int(file["size"]), str(file["xxh3_64"]))
        for name, file in fields["files"].items()
    }
    for name in files:
        if not _PLAIN_PATH.fullmatch(name):
            raise ValueError(f"it names the file {name[:100]!r}, which is not in its folder")
    if not set(fields["state"].values()) <= set(files):
        raise ValueError("it puts state in a file that it does not list")
    return Manifest(
        name=str(fields["name"]),
        run_id=str(fields["run_id"]),
        step=int(fields["step"]),
        epoch=int(fields["epoch"]),
        ends_epoch=bool(fields["ends_epoch"]),
        time=float(fields["time"]),
        metrics=_numbers(fields["metrics"]),
        scores=_numbers(fields["scores"]),
        hparams=dict(fields["hparams"]),
        policy=RetentionPolicy(**_checked_options(fields["policy"])),
        state=dict(fields["state"]),
        files=files,
        finite=bool(fields["finite"]) if "finite" in fields else None,
        allowed_infinities={k: int(n) for k, n in fields.get("allowed_infinities", {}).items()},
        earlier_rules=dict(map(_earlier_rule, fields.get("earlier_rules", ()))),
        last_restart=int(fields.get("last_restart", 0)),
        last_rewind=int(fields.get("last_rewind", 0)),
        features=frozenset(fields.get("features", ())),
        scores_left_out=int(fields["scores_left_out"]) if "scores_left_out" in fields else None,
        stored_size=size,
    )


def _numbers(stored: Mapping[str, Any]) -> dict[str, float]:
    return {name: n if type(n) is int else float(n) for name, n in stored.items()}


def _earlier_rule(fields: Mapping[str, Any]) -> tuple[PermanentRule, int]:
    options = {name: value for name, value in fields.items() if name != "last_step"}
    return PermanentRule(**_checked_options(options)), int(fields["last_step"])


def _checked_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, value in options.items():
        match name:
            case "monitor":
                is_valid = isinstance(value, str | None)
            case "mode":
                is_valid = value in ("min", "max")
            case "keep_last" | "keep_best":
                is_valid = isinstance(value, int)
            case _:
                is_valid = isinstance(value, int | None) and (name, value) != (
                    "keep_every_steps",
                    0,
                )
        if not is_valid:
            raise ValueError(f"its policy has {name}={value!r}")
    return options
