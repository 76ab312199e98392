"""`manifest.json`: what a checkpoint is, and the sizes and checksums that vouch for its files."""

import errno
import json
import math
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._retention import Policy

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
MAX_SIZE = 16 << 20
MAX_NESTING = 64
_PLAIN_PATH = re.compile(r"\w[\w.-]*")
_READ_CHUNK = 1 << 20
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.EBADMSG)


@dataclass(frozen=True)
class FileSum:
    size: int
    xxh3_64: str


Writers = Mapping[str, Callable[[Path], FileSum]]
"""By file name, the function that writes that file to a path."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    name: str
    """The folder's name when it was committed. A copy under another name is the user's own."""
    run_id: str
    step: int
    epoch: int
    ends_epoch: bool
    time: float
    metrics: Mapping[str, float]
    scores: Mapping[str, float]
    """The metrics that were measured on exactly these weights."""
    hparams: Mapping[str, Any]
    policy: Policy
    state: Mapping[str, str]
    """The file that holds each entry of the user's state."""
    files: Mapping[str, FileSum]

    @cached_property
    def size(self) -> int:
        return len(self.to_bytes()) + sum(file.size for file in self.files.values())

    def to_bytes(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        fields |= {"metrics": spell_out(self.metrics), "scores": spell_out(self.scores)}
        data = json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"
        if len(data) > MAX_SIZE:
            raise CheckpointError(
                f"A manifest may have {MAX_SIZE:,} bytes. Move bulky hparams into state."
            )
        return data


def spell_out(numbers: Mapping[str, float]) -> dict[str, float | str]:
    """Strict JSON has no NaN or infinities, so they become text."""
    return {name: n if math.isfinite(n) else str(n) for name, n in numbers.items()}


def read_manifest(checkpoint: Path) -> Manifest:
    path = checkpoint / FILE_NAME
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise _unreadable(path, error) from error
    return parse_manifest(data, path)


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
        return _from_fields(fields)
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as e:
        raise DamagedCheckpointError(f"{source} is damaged: {e}.") from e


def verify(checkpoint: Path, skip: Callable[[str], bool] = lambda name: False) -> Manifest:
    manifest = read_manifest(checkpoint)
    verify_files(checkpoint, {k: v for k, v in manifest.files.items() if not skip(k)})
    return manifest


def verify_files(checkpoint: Path, files: Mapping[str, FileSum]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(verify_file, (checkpoint / name for name in files), files.values()))


def verify_file(path: Path, expected: FileSum) -> None:
    # Read, not mapped: a bad disk block must be an error here, and not a SIGBUS.
    digest, chunk = xxhash.xxh3_64(), memoryview(bytearray(_READ_CHUNK))
    try:
        if (size := path.stat().st_size) != expected.size or not path.is_file():
            raise DamagedCheckpointError(
                f"{path} is damaged: it has {size:,} bytes, not {expected.size:,}."
            )
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(chunk):
                digest.update(chunk[:count])
    except OSError as error:
        raise _unreadable(path, error) from error
    if digest.hexdigest() != expected.xxh3_64:
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    if error.errno in _SIGNS_OF_DAMAGE:
        return DamagedCheckpointError(f"{path} is damaged: {error.strerror}.")
    return CheckpointError(f"Cannot read {path}: {error.strerror}. Mend that and start again.")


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


def _from_fields(fields: Mapping[str, Any]) -> Manifest:
    files = {
        name: FileSum(int(file["size"]), str(file["xxh3_64"]))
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
        policy=_policy(fields["policy"]),
        state=dict(fields["state"]),
        files=files,
    )


def _numbers(spelt: Mapping[str, Any]) -> dict[str, float]:
    return {name: n if type(n) is int else float(n) for name, n in spelt.items()}


def _policy(fields: Mapping[str, Any]) -> Policy:
    for name, value in fields.items():
        if not isinstance(value, str | None if name in ("monitor", "mode") else int | None):
            raise ValueError(f"its policy has {name}={value!r}")
    policy = Policy(**fields)
    if policy.keep_every_steps == 0:
        raise ValueError("its policy has keep_every_steps=0")
    return policy
