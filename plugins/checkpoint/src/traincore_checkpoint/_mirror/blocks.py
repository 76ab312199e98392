"""The history's append-only files, cut into blocks because object stores cannot append.

Only a file's last block is ever sent again, so an upload costs the new bytes and at most one block
more, however long the history is. If two copies of a block differ, the longer one is newer.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import traincore

FOLDER = "history"
SIZE = 1 << 20
_FILE_NAME = re.compile(r"\w[\w.-]*")
_BLOCK_NAME = re.compile(rf"({_FILE_NAME.pattern})\.(\d{{6}})")


class HistoryBlock(NamedTuple):
    """One block of a journal file. They are numbered from 0."""

    file: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.file}.{self.number:06d}"


def in_listing(sizes: dict[str, int]) -> dict[HistoryBlock, int]:
    """The blocks among the mirror's files, with their sizes."""
    matches = ((_BLOCK_NAME.fullmatch(name), size) for name, size in sizes.items())
    return {HistoryBlock(match[1], int(match[2])): size for match, size in matches if match}


def in_folder(run_folder: Path) -> dict[HistoryBlock, int]:
    files = [f for f in (run_folder / FOLDER).glob("*") if _FILE_NAME.fullmatch(f.name)]
    sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
    return {
        HistoryBlock(name, start // SIZE): min(SIZE, size - start)
        for name, size in sizes.items()
        for start in range(0, size, SIZE)
    }


def newer(source: dict[HistoryBlock, int], target: dict[HistoryBlock, int]) -> list[HistoryBlock]:
    return sorted(block for block, size in source.items() if size > target.get(block, 0))


def read(run_folder: Path, block: HistoryBlock) -> bytes:
    with (run_folder / FOLDER / block.file).open("rb") as file:
        file.seek(block.number * SIZE)
        return file.read(SIZE)


def write(run_folder: Path, block: HistoryBlock, data: bytes) -> None:
    path = run_folder / FOLDER / block.file
    if not path.exists():  # a reader must never see a journal with half of its first line
        path.parent.mkdir(exist_ok=True)
        traincore.write_atomically(path, b"" if block.number else data)
    with path.open("r+b") as file:
        file.seek(block.number * SIZE)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
