"""Bringing the mirror up to a run's folder, while the run adds and deletes checkpoints."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import traincore
from traincore import DamagedCheckpointError
from traincore_checkpoint._manifest import FILE_NAME, Manifest, verify_file
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.identity import RUN_FILE, ConflictError, check_same_run, identify
from traincore_checkpoint._mirror.remote import Remote, oldest_first, worth_keeping
from traincore_checkpoint._shelf import Shelf


class Uploader:
    def __init__(self, remote: Remote, run_folder: Path) -> None:
        self._remote = remote
        self._shelf = Shelf(run_folder)
        self._folder = self._shelf.run_folder
        self._damaged: set[str] = set()
        self._in_step = False  # whether what we know of the mirror can be trusted

    def catch_up(self, can_wait: Callable[[list[str]], bool]) -> None:
        """Upload the newest checkpoint, then the others whose reasons to be kept cannot wait."""
        was_in_step, self._in_step = self._in_step, False
        self._claim(was_in_step)
        for name in list(self._remote.unfinished):
            self._remote.delete(name)
        while not self._send_due(can_wait):
            pass
        self._rotate()  # finishes a rotation that a kill cut short
        self._in_step = True

    def finish(self) -> None:
        """Upload everything, now that the folder no longer changes."""
        self.catch_up(lambda reasons: False)
        self._send_history()

    def lacking(self) -> list[str]:
        """In words, what the mirror should have and is not known to."""
        local = {manifest.name: manifest for manifest in self._shelf.manifests()}
        return [
            *(f"checkpoint {name}" for name in self._due(local)),
            *(["the end of the history"] if self._due_blocks() else []),
            *([RUN_FILE] if self._run_file() != self._remote.run_file else []),
        ]

    def newest_mirrored(self) -> str | None:
        return next(reversed(oldest_first(dict(self._remote.whole))), None)

    def _claim(self, was_in_step: bool) -> None:
        """Make sure that nobody else has written to the mirror, and enter this attempt there."""
        remote, run_file = self._remote, self._run_file()
        if not was_in_step or remote.read_run_file() != remote.run_file:
            remote.survey()
            ours = identify(run_file, (), self._folder)
            check_same_run(ours, remote.identity, remote.url, self._folder)
            if remote.identity.progress > ours.progress:
                raise ConflictError(f"A later attempt of this run has taken over {remote.url}.")
        if run_file != remote.run_file:
            remote.write_run_file(run_file)

    def _send_due(self, can_wait: Callable[[list[str]], bool]) -> bool:
        """False if one was rotated away or damaged, which changes what is due."""
        local = {m.name: m for m in self._shelf.manifests() if m.name not in self._damaged}
        for name, reasons in self._due(local).items():
            if "newest" in reasons or not can_wait(reasons):
                try:
                    self._send(local[name])
                except (DamagedCheckpointError, FileNotFoundError):
                    if (path := self._shelf.path / name).exists():
                        self._damaged.add(name)
                        traincore.warn(f"{path} is damaged, so it is not mirrored.")
                    return False
                self._rotate()
        return True

    def _send(self, manifest: Manifest) -> None:
        with _held(self._shelf, manifest) as folder:
            for file, expected in manifest.files.items():  # or it could displace a whole one
                verify_file(folder / file, expected)
            self._send_history()
            self._remote.add(manifest, folder)

    def _send_history(self) -> None:
        for block in self._due_blocks():
            self._remote.write_block(block, blocks.read(self._folder, block))

    def _rotate(self) -> None:
        """Judged only by what is whole in the mirror, of which the newest always stays."""
        for name in oldest_first(self._remote.whole.keys() - worth_keeping(self._remote.whole)):
            self._remote.delete(name)

    def _due(self, local: Mapping[str, Manifest]) -> dict[str, list[str]]:
        """What the mirror lacks and would keep, newest first, each with its reasons."""
        mirrored = dict(self._remote.whole)
        kept = worth_keeping({**local, **mirrored})
        return {name: kept[name] for name in reversed(oldest_first(kept.keys() - mirrored))}

    def _due_blocks(self) -> list[blocks.Block]:
        return blocks.newer(blocks.in_folder(self._folder), self._remote.blocks)

    def _run_file(self) -> bytes:
        return (self._folder / RUN_FILE).read_bytes()


@contextmanager
def _held(shelf: Shelf, manifest: Manifest) -> Iterator[Path]:
    """A checkpoint's files, safe from rotation. Else, over a slow link, none would ever arrive."""
    # Named so that the next start clears it after a kill.
    held = Path(tempfile.mkdtemp(".uploading", f".{manifest.name}.", shelf.path))
    try:
        for file in (FILE_NAME, *manifest.files):
            source, link = shelf.path / manifest.name / file, held / file
            link.parent.mkdir(exist_ok=True)
            try:
                os.link(source, link)
            except OSError:  # not every filesystem has hard links
                shutil.copyfile(source, link)
        yield held
    finally:
        shutil.rmtree(held, ignore_errors=True)
