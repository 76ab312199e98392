"""Bringing a run's folder up to its mirror, in steps that are each safe to be killed in."""

import os
from functools import partial
from pathlib import Path

import traincore
from traincore import Checkpoint, CheckpointError, DamagedCheckpointError
from traincore_checkpoint._manifest import FileSum, Manifest, verify, verify_file
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.driver import DriverError
from traincore_checkpoint._mirror.identity import RUN_FILE, ConflictError, check_same_run, identify
from traincore_checkpoint._mirror.remote import Remote, oldest_first, worth_keeping
from traincore_checkpoint._shelf import FOLDER, Shelf


def download(remote: Remote, run_folder: Path) -> None:
    shelf = Shelf(run_folder)
    try:
        run_folder.mkdir(parents=True, exist_ok=True)
        with traincore.lock_run(run_folder):
            _bring_run_file(remote, shelf)
            for block in blocks.newer(remote.blocks, blocks.in_folder(run_folder)):
                blocks.write(run_folder, block, remote.read_block(block))
            if remote.whole or remote.damaged:
                shelf.clear_unfinished()
                _bring_newest(remote, shelf)
                _bring_best(remote, shelf)
    except (DriverError, OSError) as error:
        raise CheckpointError(
            f"Cannot fetch the run from {remote.url} into {run_folder}: {error}. "
            "Nothing is lost, so mend that and start again."
        ) from None


def _bring_run_file(remote: Remote, shelf: Shelf) -> None:
    path = shelf.run_folder / RUN_FILE
    ours = identify(path.read_bytes() if path.exists() else None, shelf.manifests(), path.parent)
    check_same_run(ours, remote.identity, remote.url, shelf.run_folder)
    if remote.run_file is not None and not ours.ids and blocks.in_folder(shelf.run_folder):
        raise ConflictError(
            f"{shelf.run_folder} holds a history, but no {RUN_FILE} to say whose. "
            f"Move the folder away to go on from the mirror {remote.url}."
        )
    if remote.run_file is not None and remote.identity.progress > ours.progress:
        traincore.write_atomically(path, remote.run_file)


def _bring_newest(remote: Remote, shelf: Shelf) -> None:
    """See to it that the newest checkpoint that is whole on either side is in the folder."""
    local, damage = shelf.contents(), []
    for name in reversed(oldest_first({*local, *remote.whole, *remote.damaged})):
        if name in local and _is_whole(shelf.path / name):
            break
        if name in remote.whole and _bring(remote, shelf, remote.whole[name]):
            break
        if name in remote.damaged:
            damage.append(remote.damaged[name])
    else:
        raise DamagedCheckpointError(
            f"Neither {shelf.run_folder} nor its mirror has a whole checkpoint:\n  "
            + "\n  ".join(damage)
            + "\nRestore one from a copy, or move them all away to start from step 1."
        )
    for problem in damage:
        traincore.warn(f"{problem} Using {name} instead.")


def _bring_best(remote: Remote, shelf: Shelf) -> None:
    """Fetch the best too, or the run would take a worse one for its best. Others can stay."""
    local = {manifest.name: manifest for manifest in shelf.manifests()}
    both = remote.whole | local
    for name, reasons in worth_keeping(both).items():
        if "best" in reasons and name not in local and not _bring(remote, shelf, both[name]):
            traincore.warn(f"{remote.damaged[name]} The run goes on without that checkpoint.")


def _bring(remote: Remote, shelf: Shelf, manifest: Manifest) -> bool:
    """Whether the mirror's copy was whole, and is now in the folder."""
    final = shelf.path / manifest.name

    def make_way() -> dict[str, FileSum]:
        if final.exists():
            shelf.set_aside([Checkpoint(path=final, step=manifest.step)])
        return {}  # no other rank adds files

    writers = {file: partial(_bring_file, remote, manifest, file) for file in manifest.files}
    try:
        shelf.commit(manifest, writers, make_way)
    except DamagedCheckpointError as error:
        remote.reject(manifest.name, str(error))
        return False
    return True


def _bring_file(remote: Remote, manifest: Manifest, file: str, path: Path) -> FileSum:
    path.parent.mkdir(exist_ok=True)
    remote.download(manifest, file, path)
    with path.open("rb") as written:
        os.fsync(written.fileno())
    traincore.sync_folder(path.parent)
    try:
        verify_file(path, manifest.files[file])
    except DamagedCheckpointError:
        source = f"{remote.url}/{FOLDER}/{manifest.name}/{file}"
        raise DamagedCheckpointError(f"{source} is damaged: its checksum is wrong.") from None
    return manifest.files[file]


def _is_whole(checkpoint: Path) -> bool:
    try:
        verify(checkpoint)
    except DamagedCheckpointError:
        return False
    return True
