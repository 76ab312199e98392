"""A run's `checkpoints` folder: listing it, and every change that is made to it.

A checkpoint appears by one rename and disappears by one rename, so a folder whose name has no
leading dot is always complete. Only checkpoints that this run committed are deleted.
"""

import os
import re
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import traincore
from traincore import Checkpoint, CheckpointError, DamagedCheckpointError, RunInfo
from traincore_checkpoint._manifest import MANIFEST_FILE, FileChecksum, FileWriters, Manifest
from traincore_checkpoint._reading import CheckpointGoneError, read_manifest
from traincore_checkpoint._retention import Retention
from traincore_checkpoint._rewinds import Rewinds, last_rewind_below, rewinds_in
from traincore_checkpoint._summaries import StoredMetrics, read_summary

CHECKPOINTS_FOLDER = "checkpoints"
DAMAGED_FOLDER = "damaged-checkpoints"
PIN_FILE = ".pinned"
_NAME = re.compile(r"step-(\d{8,18})(?:-epoch-(\d{4,18}))?(?:\.\d+)?")
_UNFINISHED = re.compile(r"\.step-\d+.*")
_DESCRIBED_IN_FULL = 20  # of the newest bulky manifests

Listing = Mapping[str, Manifest | None]
"""Checkpoints by name, oldest first, each with its manifest's summary, or None if it is damaged."""


class _Cached(NamedTuple):
    """A manifest's summary, its file's identity and the monitors for which it was read."""

    summary: Manifest
    stamp: tuple[int, int, int]
    monitors: frozenset[str]


def position_of(name: str) -> tuple[int, int] | None:
    """The step and epoch in a checkpoint's name, for sorting. None for any other name."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2] or -1)) if match else None


def base_name(step: int, epoch: int, ends_epoch: bool) -> str:
    return f"step-{step:08d}" + (f"-epoch-{epoch:04d}" if ends_epoch else "")


def last_restart_in(attempts: Sequence[Mapping[str, Any]]) -> int:
    """The number of the last attempt in `run.json` that had `resume="restart"`, or 0."""
    return max((int(each["number"]) for each in attempts if each.get("restarted")), default=0)


class CheckpointDirectory:
    """The `checkpoints` folder of one run. It can be listed while another process writes it."""

    def __init__(self, run_folder: Path, monitor: str | None = None) -> None:
        """`monitor` is that of a start which may have saved no checkpoint yet."""
        self.run_folder = run_folder.absolute()
        self.path = self.run_folder / CHECKPOINTS_FOLDER
        self._monitors = frozenset(filter(None, [monitor]))
        self._cache: dict[str, _Cached] = {}

    # Reading

    def listing(self) -> Listing:
        """This run's checkpoints since its last restart, less those that a rewind superseded."""
        restart, rewinds = self.last_restart(), self.rewinds()
        return {
            name: manifest
            for name, manifest in self._own_checkpoints().items()
            if manifest is None
            or (
                manifest.last_restart >= restart
                and manifest.last_rewind >= last_rewind_below(manifest.step, rewinds)
            )
        }

    def manifests(self) -> list[Manifest]:
        return [manifest for manifest in self.listing().values() if manifest]

    def last_restart(self) -> int:
        run = self._run_info()
        return last_restart_in(run.attempts) if run else 0

    def rewinds(self) -> Rewinds:
        run = self._run_info()
        return rewinds_in(run.rewinds) if run else {}

    def pinned(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if os.access(f"{self.path}/{name}/{PIN_FILE}", os.F_OK)}

    def existing(self, manifests: Sequence[Manifest]) -> list[Manifest]:
        """These manifests, except those whose folder the user has moved. It reads no file."""
        names = set(self._names())
        return [manifest for manifest in manifests if manifest.name in names]

    def newest_file(self, file: str) -> Path | None:
        """The file of this name in the newest checkpoint that has one."""
        names = (name for name in sorted(self._names(), reverse=True) if position_of(name))
        return next((path for name in names if (path := self.path / name / file).is_file()), None)

    def describe(self, listing: Listing) -> list[Checkpoint]:
        """The checkpoints, ranked and explained by the policy of the newest."""
        manifests = [manifest for manifest in listing.values() if manifest]
        retention = Retention.of(manifests)
        reasons = retention.reasons_to_keep(manifests, self.pinned(listing))
        ranks = retention.ranks(manifests)
        in_full = {*list(listing)[-_DESCRIBED_IN_FULL:], *list(ranks)[:1]}
        return [
            self.describe_one(
                self._whole(manifest) if name in in_full else manifest,
                reasons.get(name, ()),
                ranks.get(name),
            )
            if manifest
            else Checkpoint(path=self.path / name, step=(position_of(name) or (0,))[0])
            for name, manifest in listing.items()
        ]

    def describe_one(
        self, manifest: Manifest, kept_for: Sequence[str], rank: int | None
    ) -> Checkpoint:
        path = self.path / manifest.name
        return Checkpoint(
            path=path,
            step=manifest.step,
            epoch=manifest.epoch,
            metrics=StoredMetrics(path) if manifest.is_summary else dict(manifest.metrics),
            kept_for=tuple(kept_for),
            rank=rank,
        )

    # Adding

    def unused_name(self, name: str) -> str:
        return _unused_path(self.path / name).name

    def write_partial(self, name: str, writers: FileWriters) -> dict[str, FileChecksum]:
        """Write files of a checkpoint that is not committed yet. Any rank may call this."""
        with self.partial(name) as partial:
            return {file: write(partial / file) for file, write in writers.items()}

    @contextmanager
    def partial(self, name: str) -> Iterator[Path]:
        """The folder for those files. An `OSError` inside becomes a `CheckpointError`."""
        partial = self._partial_path(name)
        with _as_checkpoint_error(f"Cannot save the checkpoint {self.path / name}"):
            if not self.path.is_dir():
                self.path.mkdir(exist_ok=True)
                traincore.sync_folder(self.run_folder)
            partial.mkdir(exist_ok=True)
            yield partial

    def commit(
        self,
        name: str,
        writers: FileWriters,
        make_manifest: Callable[[dict[str, FileChecksum]], Manifest],
    ) -> Manifest:
        """Write the files, then the manifest that is made from their checksums, then rename."""
        final, partial = self.path / name, self._partial_path(name)
        with _as_checkpoint_error(f"Cannot save the checkpoint {final}"):
            try:
                manifest = make_manifest(self.write_partial(name, writers))
                for file in manifest.files.keys() - writers.keys():
                    (partial / file).stat()  # fails if another rank wrote to a disk of its own
                with (partial / MANIFEST_FILE).open("wb") as stream:
                    size = stream.write(manifest.to_bytes())
                    stream.flush()
                    os.fsync(stream.fileno())
                traincore.sync_folder(partial)
                partial.rename(final)
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
            traincore.sync_folder(self.path)
        return replace(manifest, stored_size=size)

    # Deleting and moving aside

    def deletable(self, manifests: Sequence[Manifest], kept: Container[str]) -> list[Manifest]:
        """Those that are not kept, except symbolic links, which lead outside the run's folder."""
        return [
            m for m in manifests if m.name not in kept and not (self.path / m.name).is_symlink()
        ]

    def delete(self, manifest: Manifest) -> bool:
        """Delete a checkpoint, unless it is pinned. The user's files move to `left-in-NAME`."""
        folder, renamed = self.path / manifest.name, self.path / f".{manifest.name}.deleted"
        with _as_checkpoint_error(f"Cannot delete the old checkpoint {folder}"):
            ours = {MANIFEST_FILE, *manifest.files}
            if user_files := [file for file in folder.glob("[!.]*") if file.name not in ours]:
                destination = _unused_path(self.path / f"left-in-{manifest.name}")
                destination.mkdir()
                for file in user_files:
                    file.rename(destination / file.name)
            folder.rename(renamed)
            if self._restore_if_pinned(renamed):
                return False
        # On NFS a file that is still open cannot be removed. The next start removes it.
        shutil.rmtree(renamed, ignore_errors=True)
        return True

    def unfinished(self) -> list[Path]:
        """The folders of saves, deletions and uploads that are under way, or that a kill ended."""
        return [self.path / name for name in self._names() if _UNFINISHED.fullmatch(name)]

    def clear_unfinished(self) -> None:
        for folder in self.unfinished():
            with _as_checkpoint_error(f"Cannot put back the pinned checkpoint {folder}"):
                if not (folder.suffix == ".deleted" and self._restore_if_pinned(folder)):
                    shutil.rmtree(folder, ignore_errors=True)

    def set_aside_damaged(self, path: Path) -> None:
        destination = _move_into(self.run_folder / DAMAGED_FOLDER, path)
        traincore.warn(f"the damaged checkpoint was moved to {destination}.")

    def set_aside_all(self) -> None:
        """Move all of this run's checkpoints aside, the damaged ones too."""
        self._set_aside(list(self._own_checkpoints()))

    def set_aside_after(self, step: int) -> None:
        """Move the checkpoints of later steps aside, the damaged ones too."""
        self._set_aside([n for n in self._own_checkpoints() if (position_of(n) or (0,))[0] > step])

    def set_aside_superseded(self) -> None:
        """Move aside any checkpoints that `listing` leaves out, for a restart or a rewind.

        They are here if that was killed while it moved them, or ran on another machine.
        """
        listed = self.listing()
        self._set_aside([name for name in self._own_checkpoints() if name not in listed])

    def _set_aside(self, names: Sequence[str]) -> None:
        if not names:
            return
        # If `checkpoints` is a link or a mount, they stay on its disk, so that nothing is copied.
        is_elsewhere = self.path.is_symlink() or self.path.is_mount()
        parent = self.path if is_elsewhere else self.run_folder
        restart, rewind = self.last_restart(), max(self.rewinds(), default=0)
        cause = f"rewind-{rewind:04d}" if rewind > restart else f"attempt-{restart:04d}"
        for name in names:
            _move_into(parent / f"checkpoints-before-{cause}", self.path / name)
            self._cache.pop(name, None)

    def _restore_if_pinned(self, renamed: Path) -> bool:
        """Undo a deletion's rename if a pin came just before it."""
        # On NFS a listing is up to date, while a name that was just looked for may seem absent.
        if not renamed.is_dir() or PIN_FILE not in os.listdir(renamed):  # noqa: PTH208
            return False
        renamed.rename(self.path / renamed.stem.removeprefix("."))
        return True

    def _own_checkpoints(self) -> Listing:
        """Leaves out another run's checkpoints, and the user's copies under other names."""
        run = self._run_info()
        return {
            name: manifest
            for name, manifest in self._read_manifests().items()
            if (
                manifest.name == name and (run is None or run.id == manifest.run_id)
                if manifest
                else (self.path / name).is_dir()
            )
        }

    def _read_manifests(self) -> Listing:
        while True:
            names = sorted((at, name) for name in self._names() if (at := position_of(name)))
            # If one is gone, a live run has committed a newer one since the folder was listed.
            with suppress(CheckpointGoneError):
                found, monitors = {}, self._monitors
                for _, name in reversed(names):  # a later start's monitor ranks older ones too
                    found[name] = summary = self._read_summary(name, monitors)
                    if summary is not None and not summary.monitors <= monitors:
                        monitors |= summary.monitors
                self._cache = {name: each for name, each in self._cache.items() if found.get(name)}
                return dict(reversed(found.items()))

    def _read_summary(self, name: str, monitors: frozenset[str]) -> Manifest | None:
        stamp = 0, 0, 0
        with suppress(OSError):  # reading it will tell why
            status = os.stat(f"{self.path}/{name}/{MANIFEST_FILE}")  # noqa: PTH116 (speed)
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
        cached = self._cache.get(name)
        if (
            cached
            and cached.stamp == stamp
            and monitors <= cached.monitors | cached.summary.monitors
        ):
            return cached.summary
        path = self.path / name
        try:
            summary = read_summary(path, stamp[2], monitors) or read_manifest(path).summary(
                monitors
            )
        except CheckpointGoneError:
            raise
        except DamagedCheckpointError:
            return None
        self._cache[name] = _Cached(summary, stamp, monitors)
        return summary

    def _whole(self, manifest: Manifest) -> Manifest:
        with suppress(DamagedCheckpointError):  # whoever uses the checkpoint will hear of it
            return read_manifest(self.path / manifest.name) if manifest.is_summary else manifest
        return manifest

    def _run_info(self) -> RunInfo | None:
        try:
            return traincore.read_run(self.run_folder)
        except traincore.ConfigError:  # with no run.json, the run takes its id from a checkpoint
            return None

    def _partial_path(self, name: str) -> Path:
        """Without a `.2` suffix, because other ranks do not know which name rank 0 chose."""
        return self.path / f".{name.partition('.')[0]}.partial"

    def _names(self) -> list[str]:
        with _as_checkpoint_error(f"Cannot list {self.path}"):
            return os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208 (speed)


def _move_into(folder: Path, path: Path) -> Path:
    with _as_checkpoint_error(f"Cannot set aside {path}"):
        folder.mkdir(exist_ok=True)
        destination = _unused_path(folder / path.name)
        shutil.move(path, destination)
    return destination


def _unused_path(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{n}") if n > 1 else path for n in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


@contextmanager
def _as_checkpoint_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{what}: {error}. The other checkpoints are whole, so mend that and start again."
        ) from error
