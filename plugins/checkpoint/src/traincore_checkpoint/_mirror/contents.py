"""The mirror's contents as they were last seen, and every change that is made to them.

A checkpoint appears when its manifest is written, and disappears when its manifest is deleted.

An object store cannot rename a folder, so a restart moves nothing. The checkpoints that follow it
go to a new folder, and the earlier folders are neither read nor changed again. A rewind is
alike, but only the checkpoints of the steps after it go to its new folder.

Nor has it hard links, so the files that checkpoints share lie in a folder beside them.
"""

import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path

from traincore import DamagedCheckpointError
from traincore_checkpoint._directory import CHECKPOINTS_FOLDER, PIN_FILE, position_of
from traincore_checkpoint._manifest import (
    MANIFEST_FILE,
    MAX_SIZE,
    FileChecksum,
    Manifest,
    parse_manifest,
)
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.blocks import HistoryBlock
from traincore_checkpoint._mirror.driver import Driver, MissingFileError
from traincore_checkpoint._mirror.identity import (
    RUN_FILE,
    MirrorConflictError,
    RunIdentity,
    identify,
)
from traincore_checkpoint._retention import Retention
from traincore_checkpoint._rewinds import Rewinds, last_rewind_below

BLOCKS_FOLDER = "history-blocks"
SHARED_FOLDER = "shared"
_FOLDER_AFTER_RESTART = re.compile(r"checkpoints-from-attempt-(\d{4,18})")


def oldest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (position_of(name), name))


def reasons_to_keep(by_name: Mapping[str, Manifest], pinned: Set[str]) -> dict[str, list[str]]:
    """Why each checkpoint stays under the policy of the newest, by name."""
    manifests = [by_name[name] for name in oldest_first(by_name)]
    return Retention.of(manifests).reasons_to_keep(manifests, pinned & by_name.keys())


def _shared_name(file: FileChecksum) -> str:
    return re.sub(r"\W", "", f"{file.xxh3_64}_{file.size}") + ".safetensors"


def _shared_names(manifest: Manifest) -> set[str]:
    return set(map(_shared_name, manifest.shared_files.values()))


class MirrorContents:
    """The `run.json`, history blocks and checkpoints in a mirror."""

    def __init__(self, driver: Driver) -> None:
        self.url = driver.url
        self.run_file: bytes | None = None
        self.identity = RunIdentity()
        self.blocks: dict[HistoryBlock, int] = {}
        self.whole: dict[str, Manifest] = {}
        """The summary of each whole checkpoint's manifest."""
        self.monitors: set[str] = set()
        """The metrics whose scores those summaries must keep."""
        self.damaged: dict[str, str] = {}
        """What is wrong with each checkpoint that has a manifest but is not whole."""
        self.unfinished: set[str] = set()
        """The checkpoints that have files but no manifest."""
        self.pinned: set[str] = set()
        self._bad_checksums: dict[str, str] = {}  # a download finds these; a listing cannot
        self.lacking_shared: dict[str, Manifest] = {}
        """Those of `damaged` whose own files are there, but not all of their shared ones."""
        self._shared: dict[str, int] = {}  # each shared file's size, or -1 if it is known to be bad
        self._shared_by_superseded: set[str] = set()
        self._last_restart = 0
        self._rewinds: Rewinds = {}
        self._driver = driver

    def path_of(self, name: str) -> str:
        """Where in the mirror a checkpoint belongs, or the folder of shared files."""
        step = (position_of(name) or (0,))[0]
        return f"{self._folder_after(last_rewind_below(step, self._rewinds))}/{name}"

    def note_rewinds(self, rewinds: Rewinds) -> None:
        """Ignore the checkpoints that these superseded, from the next `refresh` on."""
        self._rewinds = {**self._rewinds, **rewinds}

    def note_restart(self, attempt: int) -> None:
        """Ignore the checkpoints from before this attempt."""
        if attempt > self._last_restart:
            self._last_restart = attempt
            self.whole, self.damaged, self.unfinished, self._bad_checksums = {}, {}, set(), {}
            self.pinned = set()
            self.lacking_shared, self._shared = {}, {}

    def refresh(self) -> None:
        """List the mirror. It reads `run.json` last, because another machine may still write."""
        names = self._driver.names()
        if blocks.FOLDER in names:
            raise MirrorConflictError(
                f"{self.url} is a run's folder, not a mirror. Give the mirror a place of its own."
            )
        for match in filter(None, map(_FOLDER_AFTER_RESTART.fullmatch, names)):
            self.note_restart(int(match[1]))
        folders, shared = self._list_checkpoints(names)
        whole, damaged = {}, {}
        for name in reversed(oldest_first(folders)):  # a later monitor ranks older ones too
            sizes = folders[name]
            try:
                if (
                    MANIFEST_FILE in sizes
                    and (manifest := self._read_manifest(name, sizes)).name == name
                ):
                    whole[name] = manifest.summary(self.monitors)
                    self.monitors |= manifest.monitors
            except DamagedCheckpointError as error:
                damaged[name] = str(error)
        found = blocks.in_listing(self._sizes_if_listed(BLOCKS_FOLDER, names))
        run_file = self.read_run_file() if RUN_FILE in names else None
        identity = identify(run_file, whole.values(), self.url)
        if identity.rewinds.keys() - self._rewinds.keys():
            self.note_rewinds(identity.rewinds)
            self.refresh()
            return
        if (folders or found) and not identity.ids:
            raise MirrorConflictError(
                f"{self.url} holds checkpoints or a history, but no {RUN_FILE} to say whose. "
                "Empty it, or give the mirror a place of its own."
            )
        self.run_file, self.identity, self.blocks = run_file, identity, found
        self.whole, self.damaged, self.lacking_shared, self._shared = whole, damaged, {}, shared
        self.pinned = {name for name in whole if PIN_FILE in folders[name]}
        self._check_shared()
        self.unfinished = {name for name, sizes in folders.items() if MANIFEST_FILE not in sizes}
        self.note_restart(identity.last_restart)  # a restart that has uploaded no checkpoint yet

    def read_run_file(self) -> bytes | None:
        try:
            return self._driver.read(RUN_FILE)
        except MissingFileError:
            return None

    def write_run_file(self, data: bytes) -> None:
        self._driver.write(RUN_FILE, data)
        self.run_file = data

    def read_block(self, block: HistoryBlock) -> bytes:
        return self._driver.read(f"{BLOCKS_FOLDER}/{block.name}")

    def write_block(self, block: HistoryBlock, data: bytes) -> None:
        self._driver.write(f"{BLOCKS_FOLDER}/{block.name}", data)
        self.blocks[block] = len(data)

    def read_manifest(self, name: str) -> Manifest:
        """The whole manifest, and not its summary."""
        path = f"{self.path_of(name)}/{MANIFEST_FILE}"
        return parse_manifest(self._driver.read(path), f"{self.url}/{path}")

    def url_of(self, manifest: Manifest, file: str) -> str:
        return f"{self.url}/{self._path(manifest, file)}"

    def download(self, manifest: Manifest, file: str, target: Path) -> None:
        self._driver.download(self._path(manifest, file), target, manifest.files[file].size)

    def has_shared(self, file: FileChecksum) -> bool:
        return self._shared.get(_shared_name(file)) == file.size

    def files_to_upload(self, manifest: Manifest) -> list[str]:
        there = {name for name, file in manifest.shared_files.items() if self.has_shared(file)}
        return [name for name in manifest.files if name not in there]

    def mark_damaged(self, name: str, damage: str) -> None:
        self.whole.pop(name, None)
        self.lacking_shared.pop(name, None)
        self.damaged[name] = self._bad_checksums[name] = damage

    def mark_shared_damaged(self, file: FileChecksum) -> None:
        self._shared[_shared_name(file)] = -1
        self._check_shared()

    def add(self, manifest: Manifest, source: Path) -> None:
        if manifest.name in self.damaged:
            self.delete(manifest.name)
        for file in self.files_to_upload(manifest):
            expected = manifest.files[file]
            self._driver.upload(source / file, self._path(manifest, file), expected.size)
            if file in manifest.shared_files:
                self._shared[_shared_name(expected)] = expected.size
        self._driver.write(
            self._path(manifest, MANIFEST_FILE), (source / MANIFEST_FILE).read_bytes()
        )
        self.whole[manifest.name] = manifest
        self._check_shared()

    def delete_unused_shared(self) -> None:
        manifests = *self.whole.values(), *self.lacking_shared.values()
        used = self._shared_by_superseded.union(*map(_shared_names, manifests))
        for name in self._shared.keys() - used:
            self._driver.delete(f"{self.path_of(SHARED_FOLDER)}/{name}")
            del self._shared[name]

    def set_pinned(self, name: str, is_pinned: bool) -> None:
        if is_pinned:
            self._driver.write(f"{self.path_of(name)}/{PIN_FILE}", b"")
            self.pinned.add(name)
        else:
            self._driver.delete(f"{self.path_of(name)}/{PIN_FILE}")
            self.pinned.discard(name)

    def delete(self, name: str) -> None:
        folder = self.path_of(name)
        self._driver.delete(f"{folder}/{MANIFEST_FILE}")
        for known in (self.whole, self.damaged, self.lacking_shared, self._bad_checksums):
            known.pop(name, None)
        for file in self._driver.sizes(folder):
            self._driver.delete(f"{folder}/{file}")
        self.unfinished.discard(name)
        self.pinned.discard(name)

    def _list_checkpoints(
        self, names: list[str]
    ) -> tuple[dict[str, dict[str, int]], dict[str, int]]:
        """The sizes of the files of each checkpoint that counts, and those of the shared files."""
        folders: dict[str, dict[str, int]] = {}
        shared, superseded = {}, []
        for parent in set(map(self._folder_after, (0, *self._rewinds))):
            for path, size in self._sizes_if_listed(parent, names).items():
                name, _, file = path.partition("/")
                if self.path_of(name) != f"{parent}/{name}":
                    superseded += [f"{parent}/{path}"] if file == MANIFEST_FILE else []
                elif file and position_of(name):
                    folders.setdefault(name, {})[file] = size
                elif file and name == SHARED_FOLDER:
                    shared[file] = -1 if self._shared.get(file) == -1 else size
        for path in superseded if shared else ():  # they must stay whole
            with suppress(DamagedCheckpointError):
                manifest = parse_manifest(self._driver.read(path), path)
                self._shared_by_superseded |= _shared_names(manifest)
        return folders, shared

    def _folder_after(self, rewind: int) -> str:
        restart = self._last_restart
        if rewind > restart:
            return f"checkpoints-after-rewind-{rewind:04d}"
        return f"checkpoints-from-attempt-{restart:04d}" if restart else CHECKPOINTS_FOLDER

    def _path(self, manifest: Manifest, file: str) -> str:
        if shared := manifest.shared_files.get(file):
            return f"{self.path_of(SHARED_FOLDER)}/{_shared_name(shared)}"
        return f"{self.path_of(manifest.name)}/{file}"

    def _check_shared(self) -> None:
        """A checkpoint is whole exactly while the mirror has all of its shared files."""
        for name, manifest in (self.whole | self.lacking_shared).items():
            lost = [n for n, file in manifest.shared_files.items() if not self.has_shared(file)]
            if lost and name in self.whole:
                self.lacking_shared[name] = self.whole.pop(name)
                self.damaged[name] = f"{self.url_of(manifest, lost[0])} is missing or damaged."
            elif not lost and name in self.lacking_shared:
                self.whole[name] = self.lacking_shared.pop(name)
                del self.damaged[name]

    def _sizes_if_listed(self, folder: str, names: list[str]) -> dict[str, int]:
        return self._driver.sizes(folder) if folder in names else {}

    def _read_manifest(self, name: str, sizes: dict[str, int]) -> Manifest:
        folder = f"{self.url}/{self.path_of(name)}"
        if name in self._bad_checksums:
            raise DamagedCheckpointError(self._bad_checksums[name])
        if sizes[MANIFEST_FILE] > MAX_SIZE:
            raise DamagedCheckpointError(f"{folder}/{MANIFEST_FILE} is damaged: it is far too big.")
        manifest = self.read_manifest(name)
        for file, expected in manifest.files.items():
            if sizes.get(file) != expected.size and file not in manifest.shared_files:
                raise DamagedCheckpointError(f"{folder}/{file} is missing, or has the wrong size.")
        return manifest
