"""The history's append-only files, cut into blocks, because an object cannot be appended to.

Only a file's last block is ever sent again, so an upload costs the new bytes and at most one block
more, however long the history is. Of two copies of a block, the longer is the newer.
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


class Block(NamedTuple):
    file: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.file}.{self.number:06d}"


def named(sizes: dict[str, int]) -> dict[Block, int]:
    """The blocks among a listing, with their sizes."""
    matches = ((_BLOCK_NAME.fullmatch(name), size) for name, size in sizes.items())
    return {Block(match[1], int(match[2])): size for match, size in matches if match}


def in_folder(run_folder: Path) -> dict[Block, int]:
    files = [f for f in (run_folder / FOLDER).glob("*") if _FILE_NAME.fullmatch(f.name)]
    sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
    return {
        Block(name, start // SIZE): min(SIZE, size - start)
        for name, size in sizes.items()
        for start in range(0, size, SIZE)
    }


def newer(source: dict[Block, int], target: dict[Block, int]) -> list[Block]:
    return sorted(block for block, size in source.items() if size > target.get(block, 0))


def read(run_folder: Path, block: Block) -> bytes:
    with (run_folder / FOLDER / block.file).open("rb") as file:
        file.seek(block.number * SIZE)
        return file.read(SIZE)


def write(run_folder: Path, block: Block, data: bytes) -> None:
    path = run_folder / FOLDER / block.file
    if not path.exists():  # then it appears with its first line whole
        path.parent.mkdir(exist_ok=True)
        traincore.write_atomically(path, b"" if block.number else data)
    with path.open("r+b") as file:
        file.seek(block.number * SIZE)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
