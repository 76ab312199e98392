"""The media files of one run on disk: writing them, setting them aside, and bounding their size."""

import os
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from pathlib import Path

from traincore import write_atomically
from traincore_media._formats import SUFFIXES, Encoded
from traincore_media._paths import file_name, folder_of, step_of

FOLDER = "media"
SUPERSEDED = "media-superseded"


class MediaFolder:
    """Knows each file's size, so that it can make room with no further look at the disk."""

    def __init__(self, run_folder: Path, attempt: int, max_bytes: float) -> None:
        self.has_deleted = False
        """Whether a file that is not superseded had to go, to make room."""
        self._root = run_folder / FOLDER
        self._aside = run_folder / SUPERSEDED / f"before-attempt-{attempt:04d}"
        self._max_bytes = max_bytes
        # Each folder's files with their sizes, oldest first.
        self._files: defaultdict[Path, OrderedDict[Path, int]] = defaultdict(OrderedDict)
        self._bytes: Counter[Path] = Counter()
        self._total = 0
        for file in _our_files(self._aside.parent):
            self._add(file, file.stat().st_size)
        for file in _our_files(self._root):
            self._add(file, file.stat().st_size)

    def set_aside(self, after_step: int) -> None:
        """Move the files of later steps out of the media folder."""
        current = (files for folder, files in self._files.items() if folder != self._aside.parent)
        for file in [f for files in current for f in files if (step_of(f) or 0) > after_step]:
            moved = self._aside / file.relative_to(self._root)
            moved.parent.mkdir(parents=True, exist_ok=True)
            file.replace(moved)
            self._add(moved, self._forget(file))
            self._remove_empty_folders(file)

    def write(self, full_name: str, step: int, encoded: Encoded) -> None:
        """Make this the one file of that name and step."""
        relative = folder_of(full_name) / file_name(step, encoded.suffix)
        file, size = self._root / relative, len(encoded.data)
        for suffix in SUFFIXES:
            if suffix != encoded.suffix:
                self._delete(file.with_suffix(suffix))
        # A resume logs its last steps again, and a second copy of the same bytes is of no use.
        for earlier in self._aside.parent.glob("before-attempt-*"):
            if (copy := earlier / relative).is_file() and copy.read_bytes() == encoded.data:
                self._delete(copy)
        self._forget(file)
        self._make_room(size)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, encoded.data, durable=False)
        self._add(file, size)

    def _make_room(self, size: int) -> None:
        """Delete superseded files, and then the oldest of the name that takes the most room.

        A name's newest file goes only when no name has more than one.
        """
        while self._files and self._total + size > self._max_bytes:
            if (folder := self._aside.parent) not in self._files:
                self.has_deleted = True
                folder = max(self._files, key=lambda f: (len(self._files[f]) > 1, self._bytes[f]))
            self._delete(next(iter(self._files[folder])))

    def _folder_of(self, file: Path) -> Path:
        """All superseded files count as one folder's."""
        return self._aside.parent if file.is_relative_to(self._aside.parent) else file.parent

    def _add(self, file: Path, size: int) -> None:
        folder = self._folder_of(file)
        self._files[folder][file] = size
        self._bytes[folder] += size
        self._total += size

    def _forget(self, file: Path) -> int:
        """Returns the file's size, or 0 if it was not known."""
        folder = self._folder_of(file)
        size = self._files[folder].pop(file, 0)
        self._bytes[folder] -= size
        self._total -= size
        if not self._files[folder]:
            del self._files[folder], self._bytes[folder]
        return size

    def _delete(self, file: Path) -> None:
        if file in self._files.get(self._folder_of(file), ()):
            file.unlink(missing_ok=True)
            self._forget(file)
            self._remove_empty_folders(file)

    def _remove_empty_folders(self, file: Path) -> None:
        with suppress(OSError):  # the first that is not empty ends it, at the latest the run's own
            for folder in file.relative_to(self._root.parent).parents[:-1]:
                (self._root.parent / folder).rmdir()


def _our_files(root: Path) -> list[Path]:
    """The files that this plugin wrote, in the order of steps. Half-written ones are deleted."""
    steps = {}
    for parent, _, names in os.walk(root):
        for name in names:
            file = Path(parent, name)
            if (step := step_of(file)) is not None and file.is_file():
                steps[file] = step
            elif name.startswith(".step-") and name.endswith(".partial"):
                file.unlink()
    return sorted(steps, key=steps.__getitem__)
