"""Updating the mirror from a run's folder, while the run adds and deletes checkpoints."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import traincore
from traincore import DamagedCheckpointError
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._frozen.links import link_or_copy
from traincore_checkpoint._manifest import MANIFEST_FILE, Manifest
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.contents import MirrorContents, oldest_first, reasons_to_keep
from traincore_checkpoint._mirror.identity import (
    RUN_FILE,
    MirrorConflictError,
    check_same_run,
    identify,
)
from traincore_checkpoint._reading import verify_file


class Uploader:
    """Compares the folder with the mirror, uploads what is missing, and rotates the mirror."""

    def __init__(self, remote: MirrorContents, run_folder: Path) -> None:
        self._remote = remote
        self._directory = CheckpointDirectory(run_folder)
        self._folder = self._directory.run_folder
        self._damaged: set[str] = set()
        self._last_round_succeeded = False  # after a failure, the mirror must be listed again

    def upload_round(self, can_wait: Callable[[list[str]], bool]) -> None:
        """Upload the newest checkpoint, and each older one unless `can_wait(reasons)` is true."""
        had_succeeded, self._last_round_succeeded = self._last_round_succeeded, False
        self._upload_run_file(had_succeeded)
        for name in list(self._remote.unfinished):
            self._remote.delete(name)
        while not self._upload_checkpoints(can_wait):
            pass
        self._rotate()  # finishes a rotation that a kill cut short
        self._last_round_succeeded = True

    def finish(self) -> None:
        """Upload everything, now that the folder no longer changes."""
        self.upload_round(lambda reasons: False)
        self._upload_history()

    def describe_missing(self) -> list[str]:
        """What the mirror should have and is not known to have, as phrases for a warning."""
        local = {manifest.name: manifest for manifest in self._directory.manifests()}
        return [
            *(f"checkpoint {name}" for name in self._missing_checkpoints(local)),
            *(["the end of the history"] if self._missing_blocks() else []),
            *([RUN_FILE] if self._run_file() != self._remote.run_file else []),
        ]

    def newest_mirrored(self) -> str | None:
        return next(reversed(oldest_first(dict(self._remote.whole))), None)

    def _upload_run_file(self, had_succeeded: bool) -> None:
        """Check that no other run or later attempt has written to the mirror, then update it."""
        remote, run_file = self._remote, self._run_file()
        if not had_succeeded or remote.read_run_file() != remote.run_file:
            remote.refresh()
            ours = identify(run_file, (), self._folder)
            check_same_run(ours, remote.identity, remote.url, self._folder)
            if remote.identity.progress > ours.progress:
                raise MirrorConflictError(
                    f"A later attempt of this run has taken over {remote.url}."
                )
        if run_file != remote.run_file:
            remote.write_run_file(run_file)

    def _upload_checkpoints(self, can_wait: Callable[[list[str]], bool]) -> bool:
        """Returns False if one was rotated away or damaged, so the caller must compare again."""
        local = {m.name: m for m in self._directory.manifests() if m.name not in self._damaged}
        for name, reasons in self._missing_checkpoints(local).items():
            if "newest" in reasons or not can_wait(reasons):
                try:
                    self._upload_checkpoint(local[name])
                except (DamagedCheckpointError, FileNotFoundError):
                    if (path := self._directory.path / name).exists():
                        self._damaged.add(name)
                        traincore.warn(f"{path} is damaged, so it is not mirrored.")
                    return False
                self._rotate()
        return True

    def _upload_checkpoint(self, manifest: Manifest) -> None:
        files = self._remote.files_to_upload(manifest)
        with _linked_copy(self._directory, manifest, files) as folder:
            # A damaged checkpoint must not cause a whole one to be rotated out of the mirror.
            for file in files:
                verify_file(folder / file, manifest.files[file])
            self._upload_history()
            self._remote.add(manifest, folder)

    def _upload_history(self) -> None:
        for block in self._missing_blocks():
            self._remote.write_block(block, blocks.read(self._folder, block))

    def _rotate(self) -> None:
        """Apply retention to the mirror's whole checkpoints only, so that its newest stays."""
        remote = self._remote
        pinned = self._directory.pinned(remote.whole)
        for name in pinned ^ remote.pinned:
            remote.set_pinned(name, name in pinned)
        for name in oldest_first(remote.whole.keys() - reasons_to_keep(remote.whole, pinned)):
            remote.delete(name)
        self._remote.delete_unused_shared()

    def _missing_checkpoints(self, local: Mapping[str, Manifest]) -> dict[str, list[str]]:
        """What the mirror lacks and would keep, newest first, each with its reasons."""
        mirrored = dict(self._remote.whole)
        kept = reasons_to_keep({**local, **mirrored}, self._directory.pinned(local))
        return {name: kept[name] for name in reversed(oldest_first(kept.keys() - mirrored))}

    def _missing_blocks(self) -> list[blocks.HistoryBlock]:
        return blocks.newer(blocks.in_folder(self._folder), self._remote.blocks)

    def _run_file(self) -> bytes:
        return (self._folder / RUN_FILE).read_bytes()


@contextmanager
def _linked_copy(
    directory: CheckpointDirectory, manifest: Manifest, files: Iterable[str]
) -> Iterator[Path]:
    """Hard links to a checkpoint's files, so that rotation cannot cut a slow upload short."""
    # The name marks it as unfinished, so that the next start clears it after a kill.
    copy = Path(tempfile.mkdtemp(".uploading", f".{manifest.name}.", directory.path))
    try:
        for file in (MANIFEST_FILE, *files):
            link_or_copy(directory.path / manifest.name / file, copy / file)
        yield copy
    finally:
        shutil.rmtree(copy, ignore_errors=True)
