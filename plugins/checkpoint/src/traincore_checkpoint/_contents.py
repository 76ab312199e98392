"""Turning a snapshot into a checkpoint's files, and those files back into a snapshot."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from traincore import CheckpointError, DamagedCheckpointError, Snapshot
from traincore_checkpoint._decoding import Decoder
from traincore_checkpoint._directory import CHECKPOINTS_FOLDER
from traincore_checkpoint._encoding import Encoder
from traincore_checkpoint._frozen.loading import FrozenReader, ReadTensor
from traincore_checkpoint._frozen.script import ScriptState
from traincore_checkpoint._hparams import check_hparams
from traincore_checkpoint._manifest import MANIFEST_FILE, SHARED_PREFIX, FileWriters
from traincore_checkpoint._mapped_files import MappedFiles
from traincore_checkpoint._non_finite import NonFiniteCounts
from traincore_checkpoint._own_shards import OwnShards
from traincore_checkpoint._reading import OpenCheckpoint
from traincore_checkpoint._shards import (
    RANK_PREFIX,
    SHARD_PREFIX,
    ShardReader,
    is_per_rank,
    local_shards,
    rank_file,
    shard_file,
)
from traincore_checkpoint._staging import StagingBuffer
from traincore_checkpoint._tensor_file import TensorFile, write_live, write_staged

INTERNAL_FILE = "traincore.internal.safetensors"


@dataclass(frozen=True)
class PendingFiles:
    """The files that one rank is about to write."""

    writers: FileWriters
    non_finite: NonFiniteCounts
    """The writers fill this in as they run."""
    parameters: Mapping[str, Container[str]]
    """For each entry, the names of the parameters in its file."""
    sharded_parameters: Mapping[str, str]
    """The entry for each shard key that is a parameter's."""
    features: set[str]
    """The manifest's `FEATURES` that a reader of these files must know."""

    def is_parameter(self, entry: str, name: str) -> bool:
        return name in self.parameters.get(entry, ()) or self.sharded_parameters.get(name) == entry


def file_names(snapshot: Snapshot) -> dict[str, str]:
    """Each entry's file. It has the entry's name only if that is safe on every filesystem."""
    names = {}
    for entry in snapshot.state:
        stem = re.sub(r"[^a-z0-9_]", "_", entry.lower())[:64]
        differs_only_in_case = any(
            other != entry and other.lower() == entry.lower() for other in snapshot.state
        )
        if re.fullmatch(r"\w[\w-]{0,63}", entry, re.ASCII) and not differs_only_in_case:
            names[entry] = f"{entry}.safetensors"
        else:
            names[entry] = f"{stem}.{xxhash.xxh32_hexdigest(ascii(entry).encode())}.safetensors"
    return names


def check(snapshot: Snapshot) -> None:
    """Raise `StateError` or `CheckpointError` if the snapshot could not be saved."""
    check_hparams(snapshot.hparams)
    for file in _encode(snapshot, 0, Encoder(allow_lazy=True)).values():
        file.layout().header()


def prepare_files(
    snapshot: Snapshot,
    rank: int,
    parameter_addresses: Container[int],
    staging: StagingBuffer | None,
    take_out_frozen: Callable[[dict[str, TensorFile], dict[str, str | None]], object] | None = None,
) -> PendingFiles:
    """Encode this rank's files.

    With `staging`, the writers may run on any thread, after its `finish_copy`. Without it
    they read the live tensors, so they must finish before training goes on.
    """
    encoder, counts = Encoder(parameter_addresses), NonFiniteCounts()
    files = _encode(snapshot, rank, encoder)
    if take_out_frozen is not None:
        entries = {name: entry for entry, name in file_names(snapshot).items()}
        names = [name for name in (*entries, shard_file(rank)) if name in files]
        take_out_frozen(files, {name: entries.get(name) for name in names})
    if staging is None:
        writers = {name: partial(write_live, file, counts) for name, file in files.items()}
    else:
        copies = staging.copy(files)
        writers = {name: partial(write_staged, *copy, counts) for name, copy in copies.items()}
    return PendingFiles(
        writers, counts, encoder.parameters, encoder.sharded_parameters, encoder.features
    )


def load(path: Path, meshes: Sequence[Any] = (), script: ScriptState | None = None) -> Snapshot:
    """Verify and read a checkpoint. Its tensors stay usable if the files are deleted later."""
    if path.parent.name != CHECKPOINTS_FOLDER and not (path / MANIFEST_FILE).exists():
        raise CheckpointError(
            f"{path} is not a checkpoint: it has no {MANIFEST_FILE}. "
            "Name a run's folder, or one of the folders in its checkpoints."
        )
    with OpenCheckpoint(path) as checkpoint:
        manifest = checkpoint.manifest
        # Shared files, and those that grow in number with the ranks, are verified on use.
        on_use = SHARED_PREFIX, SHARD_PREFIX, RANK_PREFIX
        checkpoint.verify(name for name in manifest.files if not name.startswith(on_use))
        if INTERNAL_FILE not in manifest.files:
            raise CheckpointError(f"{path} lists no {INTERNAL_FILE}, so it holds no position.")
        reader = FrozenReader(checkpoint, files := MappedFiles(), script)
        shards = ShardReader(checkpoint, reader, meshes, files)
        new_decoder = partial(Decoder, shards.unread, own_shards := OwnShards(meshes))
        decoder = new_decoder()

        def read_file(name: str, entry: str | None = None) -> Any:
            return read(path / name, decoder, files, partial(reader.open, name, entry))

        def load_own(rank: int) -> Any:
            if (name := rank_file(rank)) not in manifest.files:
                raise CheckpointError(f"{path} lists no {name}, which rank {rank} must have saved.")
            checkpoint.verify([name])
            return read(path / name, new_decoder(), files, partial(reader.open, name))

        snapshot = Snapshot(
            run_id=manifest.run_id,
            step=manifest.step,
            epoch=manifest.epoch,
            ends_epoch=manifest.ends_epoch,
            metrics=manifest.metrics,
            hparams=manifest.hparams,
            state={entry: read_file(name, entry) for entry, name in manifest.state.items()},
            internal=read_file(INTERNAL_FILE),
            release=files.release if files.has_large_tensors else None,
            complete=reader.complete if reader.skipped else None,
        )
        if own_shards.has_any or any(map(is_per_rank, manifest.files)):
            checkpoint.keep_open()
            snapshot = replace(snapshot, load_own=load_own, release=files.release)
    if script is not None:
        script.skipped_before = reader.skipped
    return snapshot


def read(
    path: Path,
    decoder: Decoder,
    files: MappedFiles,
    open_file: Callable[[], tuple[Any, ReadTensor]] | None = None,
) -> Any:
    """Decode one verified file. `open_file` stands in for `files.open(path)`."""
    # A device context slows every call to torch, so it is entered only if the default is not CPU.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with on_cpu:
            return decoder.decode(*(open_file() if open_file else files.open(path)))
    except DamagedCheckpointError:  # in a shared file
        raise
    except Exception as error:
        # The checksum was right, so this is not damage. Trying an older checkpoint would hide it.
        raise CheckpointError(
            f"{path} is whole but cannot be read: {error}. It may need a newer torch or plugin."
        ) from error


def _encode(snapshot: Snapshot, rank: int, encoder: Encoder) -> dict[str, TensorFile]:
    """The files that this rank writes, by name. They refer to the live tensors."""
    if snapshot.own_state is not None:
        files = {rank_file(rank): encoder.encode_rank(snapshot.own_state, snapshot.internal)}
    else:
        files = {
            name: encoder.encode_entry(entry, snapshot.state[entry])
            for entry, name in file_names(snapshot).items()
        }
        files[INTERNAL_FILE] = encoder.encode_internal(snapshot.internal)
    encoder.record_shared_memory()
    if encoder.sharded:
        files[shard_file(rank)] = local_shards(encoder.sharded, encoder.sharded_parameters)
    return files
