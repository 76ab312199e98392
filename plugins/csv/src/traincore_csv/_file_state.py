"""The size, checksum and columns of metrics.csv, saved so that a resume can verify it quickly."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from traincore import write_atomically

CHUNK_SIZE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class CsvFileState:
    """Describes metrics.csv as the sink last wrote it."""

    attempt: int
    """The attempt whose history the file shows."""
    last: int = 0
    """The number of the record in the last row."""
    size: int = 0
    crc: int = 0
    columns: dict[str, int] = field(default_factory=dict)
    """Each name in the header, with the number of the first record that has it."""

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(vars(self)).encode(), durable=False)

    def is_prefix_of(self, file: BinaryIO) -> bool:
        """Whether the file starts with the described bytes. Leaves it positioned at their end."""
        crc, left = 0, self.size
        while chunk := file.read(min(left, CHUNK_SIZE)):
            crc, left = zlib.crc32(chunk, crc), left - len(chunk)
        return (crc, left) == (self.crc, 0)
