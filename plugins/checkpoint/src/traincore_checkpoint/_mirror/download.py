"""Updating a run's folder from its mirror. A kill at any point loses nothing."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import traincore
from traincore import CheckpointError, DamagedCheckpointError
from traincore_checkpoint._directory import PIN_FILE, CheckpointDirectory
from traincore_checkpoint._frozen.links import link_into_checkpoints, link_or_copy, sync_file
from traincore_checkpoint._manifest import FileChecksum, Manifest
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.contents import MirrorContents, oldest_first, reasons_to_keep
from traincore_checkpoint._mirror.driver import DriverError, MissingFileError
from traincore_checkpoint._mirror.identity import (
    RUN_FILE,
    MirrorConflictError,
    check_same_run,
    identify,
)
from traincore_checkpoint._reading import verify, verify_file

_NEEDED = {"best", "pinned", "finite", "unchecked"}


def download(remote: MirrorContents, run_folder: Path) -> None:
    directory = CheckpointDirectory(run_folder)
    try:
        run_folder.mkdir(parents=True, exist_ok=True)
        with traincore.lock_run(run_folder):
            known = set() if _download_run_file(remote, directory) else set(directory.listing())
            for block in blocks.newer(remote.blocks, blocks.in_folder(run_folder)):
                blocks.write(run_folder, block, remote.read_block(block))
            if remote.whole or remote.damaged:
                directory.clear_unfinished()
                directory.set_aside_superseded()
                _download_newest(remote, directory)
                _download_best_and_finite(remote, directory)
                # The folder's word on its own pins stands, unless the mirror is further along.
                for name in (remote.pinned - known) & directory.listing().keys():
                    (directory.path / name / PIN_FILE).touch()
    except (DriverError, OSError) as error:
        raise CheckpointError(
            f"Cannot fetch the run from {remote.url} into {run_folder}: {error}. "
            "Nothing is lost, so mend that and start again."
        ) from None


def _download_run_file(remote: MirrorContents, directory: CheckpointDirectory) -> bool:
    """Returns whether the mirror's was the newer."""
    path = directory.run_folder / RUN_FILE
    ours = identify(
        path.read_bytes() if path.exists() else None, directory.manifests(), path.parent
    )
    check_same_run(ours, remote.identity, remote.url, directory.run_folder)
    if remote.run_file is not None and not ours.ids and blocks.in_folder(directory.run_folder):
        raise MirrorConflictError(
            f"{directory.run_folder} holds a history, but no {RUN_FILE} to say whose. "
            f"Move the folder away to go on from the mirror {remote.url}."
        )
    if remote.run_file is None or remote.identity.progress <= ours.progress:
        return False
    traincore.write_atomically(path, remote.run_file)
    return True


def _download_newest(remote: MirrorContents, directory: CheckpointDirectory) -> None:
    """Make sure that the folder has the newest checkpoint that is whole on either side."""
    local, damage = directory.listing(), []
    for name in reversed(oldest_first({*local, *remote.whole, *remote.damaged})):
        if name in local and _is_whole(directory.path / name):
            break
        if name in remote.whole and _download_checkpoint(remote, directory, remote.whole[name]):
            break
        if name in remote.damaged:
            damage.append(remote.damaged[name])
    else:
        # The resume may find a shared file's tensors in the script. It says so if it does not.
        for name in reversed(oldest_first(remote.lacking_shared)):
            if _download_checkpoint(remote, directory, remote.lacking_shared[name], lenient=True):
                return
        raise DamagedCheckpointError(
            f"Neither {directory.run_folder} nor its mirror has a whole checkpoint:\n  "
            + "\n  ".join(damage)
            + "\nRestore one from a copy, or move them all away to start from step 1."
        )
    for problem in damage:
        traincore.warn(f"{problem} Using {name} instead.")


def _download_best_and_finite(remote: MirrorContents, directory: CheckpointDirectory) -> None:
    """Download the best, the pinned, and the last finite checkpoint of a run that has diverged.

    Without them the run would take a worse one for its best, or have nothing to go back to.
    Milestones and other older checkpoints stay in the mirror.
    """
    local = {manifest.name: manifest for manifest in directory.manifests()}
    both = remote.whole | local
    for name, reasons in reasons_to_keep(both, remote.pinned).items():
        is_needed = name not in local and not _NEEDED.isdisjoint(reasons)
        if is_needed and not (
            name in remote.whole and _download_checkpoint(remote, directory, both[name])
        ):
            traincore.warn(f"{remote.damaged[name]} The run goes on without that checkpoint.")


def _download_checkpoint(
    remote: MirrorContents,
    directory: CheckpointDirectory,
    manifest: Manifest,
    *,
    lenient: bool = False,
) -> bool:
    """Download a checkpoint. Returns False if the mirror's copy is damaged.

    With `lenient`, a shared file that is damaged is taken as it is.
    """
    final = directory.path / manifest.name

    def set_aside_local_copy(_: object) -> Manifest:
        whole = remote.read_manifest(manifest.name) if manifest.is_summary else manifest
        if final.exists():
            directory.set_aside_damaged(final)
        return whole

    writers = {file: partial(_download_file, remote, manifest, file) for file in manifest.files}
    for file in manifest.shared_files:
        writers[file] = partial(_get_shared_file, remote, directory, manifest, lenient)
    try:
        directory.commit(manifest.name, writers, set_aside_local_copy)
    except DamagedCheckpointError as error:
        if lenient or manifest.name not in remote.lacking_shared:
            remote.mark_damaged(manifest.name, str(error))
        return False
    return True


def _get_shared_file(
    remote: MirrorContents,
    directory: CheckpointDirectory,
    manifest: Manifest,
    lenient: bool,
    path: Path,
) -> FileChecksum:
    """Link to the folder's own copy if that is whole, and else download it."""
    expected = manifest.files[path.name]
    if (source := directory.newest_file(path.name)) is not None:
        with suppress(DamagedCheckpointError):
            verify_file(source, expected)
            link_or_copy(source, path)
            return expected
    try:
        _download_file(remote, manifest, path.name, path)
    except (DamagedCheckpointError, MissingFileError) as error:
        remote.mark_shared_damaged(expected)
        if not lenient:
            raise DamagedCheckpointError(str(error)) from None
        path.touch()
    else:
        link_into_checkpoints(directory, path, expected)
    return expected


def _download_file(
    remote: MirrorContents, manifest: Manifest, file: str, path: Path
) -> FileChecksum:
    path.parent.mkdir(exist_ok=True)
    remote.download(manifest, file, path)
    sync_file(path)
    traincore.sync_folder(path.parent)
    try:
        verify_file(path, manifest.files[file])
    except DamagedCheckpointError:
        source = remote.url_of(manifest, file)
        raise DamagedCheckpointError(f"{source} is damaged: its checksum is wrong.") from None
    return manifest.files[file]


def _is_whole(checkpoint: Path) -> bool:
    try:
        verify(checkpoint)
    except DamagedCheckpointError:
        return False
    return True
