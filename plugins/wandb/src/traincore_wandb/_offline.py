"""Finding the last row in the SDK's offline files, for which it has no reader.

Such a file is a LevelDB log behind a short header. Reading stops at the first torn or unknown
chunk. At worst, some rows are then sent twice.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from traincore_wandb._sync_state import RECORD, SyncPosition

_FILE_HEADER = b":W&B\xe1\xbe\x00"
_BLOCK_SIZE = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, size, kind
_KINDS_THAT_END_A_RECORD = (1, 4)


def last_offline_position(wandb_folder: Path, run_id: str) -> SyncPosition:
    """The furthest position in any offline file of this W&B run."""
    files = wandb_folder.glob("offline-run-*/*.wandb")
    return max(
        (_last_position(f) for f in files if f.name == f"run-{run_id}.wandb"),
        default=SyncPosition(),
    )


def _last_position(file: Path) -> SyncPosition:
    last, key = None, RECORD.encode()
    for data in _records(file):
        if key in data and (record := Record.FromString(data)).HasField("history"):
            last = record
    if last is None:
        return SyncPosition()
    items = last.history.item
    return SyncPosition.from_row(
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}
    )


def _records(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        if stream.read(len(_FILE_HEADER)) != _FILE_HEADER:
            return
        pending = b""
        while block := stream.read(_BLOCK_SIZE - stream.tell() % _BLOCK_SIZE):
            position = 0
            while position + _CHUNK_HEADER.size <= len(block):
                checksum, size, kind = _CHUNK_HEADER.unpack_from(block, position)
                position += _CHUNK_HEADER.size + size
                chunk = block[position - size : position]
                if zlib.crc32(chunk, zlib.crc32(bytes([kind]))) != checksum:
                    return
                pending += chunk
                if kind in _KINDS_THAT_END_A_RECORD:
                    yield pending
                    pending = b""
