"""The files that checkpoints share by hard links. Each names its tensors by their digests."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash

import traincore
from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._frozen.digests import HostTensor
from traincore_checkpoint._frozen.links import link_into_checkpoints, link_or_copy, sync_file
from traincore_checkpoint._manifest import SHARED_PREFIX, FileChecksum
from traincore_checkpoint._reading import verify_file
from traincore_checkpoint._tensor_file import MAX_HEADER, TensorFile, write_file

Tensors = Mapping[str, torch.Tensor]
"""By digest."""


def prefix_of(rank: int) -> str:
    return f"{SHARED_PREFIX}{rank:05d}-"


def name_for(rank: int, tensors: Tensors) -> str:
    digest = xxhash.xxh3_64_hexdigest("".join(sorted(tensors)).encode())
    return f"{prefix_of(rank)}{digest}.safetensors"


def read_places(path: Path) -> dict[str, dict[str, Any]]:
    """Each tensor's `dtype`, `shape`, `start` and `size` in a file that was not verified.

    It is empty if the header is damaged.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(0)  # on macOS, /dev/fd shares its offset with the descriptor
                length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER)
                header = json.loads(file.read(length))
            return {
                digest: {**place, "start": 8 + length + start, "size": int(end - start)}
                for digest, place in header.items()
                if digest != "__metadata__"
                for start, end in [place["data_offsets"]]
            }
    return {}


@dataclass
class SharedFile:
    """One file that the next checkpoint may link to."""

    name: str
    checksum: FileChecksum
    sizes: Mapping[str, int]
    """The bytes of each of its tensors, by digest."""
    source: Path | None = None
    """Where a committed checkpoint has it. None while it is new."""
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum(self.sizes.values())

    @classmethod
    def write(cls, tensors: Tensors, path: Path, *, verify: bool = False) -> "SharedFile":
        """Write the file without syncing it. With `verify`, each digest is checked on the way."""

        def parts() -> Iterator[bytes | memoryview]:
            layout = TensorFile("The frozen tensors", None, dict(sorted(tensors.items()))).layout()
            yield layout.header()
            for digest in (name for group in layout.groups for name in group.names):
                host = HostTensor.of(tensors[digest])
                if verify:  # training goes on, so check the very bytes that are written
                    host = host.copy()
                    if host.digest() != digest:
                        raise CheckpointError(
                            f"The checkpoints' shared file {path.name} is damaged, and a frozen "
                            "tensor changed before it could be written again. Start again."
                        )
                yield host.data

        sizes = {digest: tensor.nbytes for digest, tensor in tensors.items()}
        return cls(path.name, write_file(path, parts(), sync=False), sizes)

    def add_to(self, directory: CheckpointDirectory, tensors: Tensors, path: Path) -> FileChecksum:
        """Give a new checkpoint the file, whole and synced. `tensors` are the live ones in it."""
        if self.source is not None:
            try:
                link_or_copy(self.source, path)
                verify_file(path, self.checksum, self.source)
                return self.checksum
            except (DamagedCheckpointError, FileNotFoundError, IsADirectoryError) as error:
                traincore.warn(f"{error} It is written again, from the tensors in memory.")
            path.unlink(missing_ok=True)
            rewritten = self.write(tensors, path, verify=True)
            self.checksum, self.sizes, self.nbytes = (
                rewritten.checksum,
                rewritten.sizes,
                rewritten.nbytes,
            )
        sync_file(path)
        link_into_checkpoints(directory, path, self.checksum)
        return self.checksum
