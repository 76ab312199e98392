"""A run's `checkpoints` folder: what is in it, and the only ways in which it changes.

A checkpoint appears by one rename and disappears by one, so a name without a leading dot is
always whole. Nothing is deleted unless this run committed it.
"""

import os
import re
import shutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import traincore
from traincore import Checkpoint, CheckpointError, DamagedCheckpointError
from traincore_checkpoint._manifest import FILE_NAME, FileSum, Manifest, Writers, read_manifest
from traincore_checkpoint._retention import Policy, ranks_of, reasons_to_keep

FOLDER = "checkpoints"
DAMAGED_FOLDER = "damaged-checkpoints"
_NAME = re.compile(r"step-(\d{8,18})(?:-epoch-(\d{4,18}))?(?:\.\d+)?")
_UNFINISHED = re.compile(r"\.step-\d+.*")


def place_of(name: str) -> tuple[int, int] | None:
    """Where a checkpoint's name puts it in the run, or None if it is no checkpoint's name."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2] or -1)) if match else None


def base_name(step: int, epoch: int, ends_epoch: bool) -> str:
    return f"step-{step:08d}" + (f"-epoch-{epoch:04d}" if ends_epoch else "")


class Shelf:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder.absolute()
        self.path = self.run_folder / FOLDER
        self._manifests: dict[str, Manifest | None] = {}  # whole ones never change

    def contents(self) -> dict[str, Manifest | None]:
        """This run's checkpoints by name, oldest first, with None for a damaged manifest."""
        run_id = _id_of(self.run_folder)
        names = sorted((place, name) for name in self._names() if (place := place_of(name)))
        self._manifests = {n: self._manifests.get(n) or self._read(n) for _, n in names}
        return {
            name: manifest
            for name, manifest in self._manifests.items()
            if (
                manifest.name == name and run_id in (None, manifest.run_id)
                if manifest
                else (self.path / name).is_dir()
            )
        }

    def manifests(self) -> list[Manifest]:
        return [manifest for manifest in self.contents().values() if manifest]

    def still_there(self, manifests: Sequence[Manifest]) -> list[Manifest]:
        """Less those that the user has moved. Far quicker than `manifests`."""
        names = set(self._names())
        return [manifest for manifest in manifests if manifest.name in names]

    def describe(self) -> list[Checkpoint]:
        """The checkpoints, judged by the policy under which the newest was saved."""
        contents = self.contents()
        whole = [manifest for manifest in contents.values() if manifest]
        policy = whole[-1].policy if whole else Policy()
        reasons, ranks = reasons_to_keep(whole, policy), ranks_of(whole, policy)
        return [
            self.checkpoint(manifest, reasons.get(name, ()), ranks.get(name))
            if manifest
            else Checkpoint(path=self.path / name, step=(place_of(name) or (0,))[0])
            for name, manifest in contents.items()
        ]

    def checkpoint(
        self, manifest: Manifest, kept_for: Sequence[str], rank: int | None
    ) -> Checkpoint:
        return Checkpoint(
            path=self.path / manifest.name,
            step=manifest.step,
            epoch=manifest.epoch,
            metrics=manifest.metrics,
            kept_for=tuple(kept_for),
            rank=rank,
        )

    def free_name(self, name: str) -> str:
        return _unused(self.path / name).name

    def write_partial(self, name: str, writers: Writers) -> dict[str, FileSum]:
        """Write files of a checkpoint that is yet to be committed. Every rank may."""
        partial = self._partial(name)
        with _naming_failures(f"Cannot save the checkpoint {self.path / name}"):
            if not self.path.is_dir():
                self.path.mkdir(exist_ok=True)
                traincore.sync_folder(self.run_folder)
            partial.mkdir(exist_ok=True)
            return {file: write(partial / file) for file, write in writers.items()}

    def commit(
        self,
        manifest: Manifest,
        writers: Writers,
        wait_for_the_rest: Callable[[], Mapping[str, FileSum]],
    ) -> Manifest:
        """Returns the manifest with its files filled in."""
        final, partial = self.path / manifest.name, self._partial(manifest.name)
        with _naming_failures(f"Cannot save the checkpoint {final}"):
            try:
                files = {**self.write_partial(manifest.name, writers), **wait_for_the_rest()}
                for name in files.keys() - writers.keys():
                    (partial / name).stat()  # another machine's, if the folder is not shared
                manifest = replace(manifest, files=files)
                traincore.write_atomically(partial / FILE_NAME, manifest.to_bytes())
                partial.rename(final)
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
            traincore.sync_folder(self.path)
        return manifest

    def surplus(self, manifests: Sequence[Manifest], kept: Container[str]) -> list[Manifest]:
        # A link leads outside the run's folder, where nothing is ours to delete.
        return [
            m for m in manifests if m.name not in kept and not (self.path / m.name).is_symlink()
        ]

    def delete(self, manifest: Manifest) -> None:
        folder, doomed = self.path / manifest.name, self.path / f".{manifest.name}.deleted"
        with _naming_failures(f"Cannot delete the old checkpoint {folder}"):
            ours = {FILE_NAME, *manifest.files}
            if theirs := [f for f in folder.glob("[!.]*") if f.name not in ours]:
                (refuge := _unused(self.path / f"left-in-{manifest.name}")).mkdir()
                for file in theirs:
                    file.rename(refuge / file.name)
            folder.rename(doomed)
        # NFS keeps a file that is still open. The next start clears it.
        shutil.rmtree(doomed, ignore_errors=True)

    def unfinished(self) -> list[Path]:
        """What a killed save or rotation left behind."""
        return [self.path / name for name in self._names() if _UNFINISHED.fullmatch(name)]

    def clear_unfinished(self) -> None:
        for folder in self.unfinished():
            shutil.rmtree(folder, ignore_errors=True)

    def set_aside(self, damaged: Sequence[Checkpoint]) -> None:
        for checkpoint in damaged:
            with _naming_failures(f"Cannot set aside {checkpoint.path}"):
                (self.run_folder / DAMAGED_FOLDER).mkdir(exist_ok=True)
                aside = _unused(self.run_folder / DAMAGED_FOLDER / checkpoint.path.name)
                shutil.move(checkpoint.path, aside)
            traincore.warn(f"the damaged checkpoint was moved to {aside}.")

    def _partial(self, name: str) -> Path:
        return self.path / f".{name.partition('.')[0]}.partial"

    def _names(self) -> list[str]:
        with _naming_failures(f"Cannot list {self.path}"):
            return os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208 (speed)

    def _read(self, name: str) -> Manifest | None:
        try:
            return read_manifest(self.path / name)
        except DamagedCheckpointError:
            return None


def _id_of(run_folder: Path) -> str | None:
    try:
        return traincore.read_run(run_folder).id
    except traincore.ConfigError:  # no run.json: the checkpoints will give the run its id
        return None


def _unused(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{n}") if n > 1 else path for n in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


@contextmanager
def _naming_failures(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{what}: {error}. The other checkpoints are whole, so mend that and start again."
        ) from error
