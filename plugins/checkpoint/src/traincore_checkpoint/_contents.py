"""A snapshot as files, and files as a snapshot."""

import json
import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash

from traincore import CheckpointError, Snapshot
from traincore_checkpoint._decoding import Decoder
from traincore_checkpoint._encoding import encode
from traincore_checkpoint._manifest import Writers, verify
from traincore_checkpoint._shards import SHARDS, ShardReader, local_shards, shard_file
from traincore_checkpoint._staging import Staging
from traincore_checkpoint._tensor_file import TREE_KEY, TensorFile, write_live, write_staged

INTERNAL_FILE = "traincore.internal.safetensors"


def file_names(snapshot: Snapshot) -> dict[str, str]:
    """An entry's name is its file's only if that is safe on every filesystem."""
    names = {}
    for entry in snapshot.state:
        stem = re.sub(r"[^a-z0-9_]", "_", entry.lower())[:64]
        twin = any(other != entry and other.lower() == entry.lower() for other in snapshot.state)
        if re.fullmatch(r"\w[\w-]{0,63}", entry, re.ASCII) and not twin:
            names[entry] = f"{entry}.safetensors"
        else:
            names[entry] = f"{stem}.{xxhash.xxh32_hexdigest(ascii(entry).encode())}.safetensors"
    return names


def check(snapshot: Snapshot) -> None:
    for file in _files(snapshot, 0, is_trial=True).values():
        file.header()


def staged_writers(snapshot: Snapshot, rank: int, staging: Staging) -> Writers:
    """Copy the state now. The writers may then run on any thread."""
    staged = staging.copy(_files(snapshot, rank))
    return {name: partial(write_staged, *each) for name, each in staged.items()}


def live_writers(snapshot: Snapshot, rank: int) -> Writers:
    """Writers that read the live tensors, and so must run before training goes on."""
    return {name: partial(write_live, file) for name, file in _files(snapshot, rank).items()}


def load(checkpoint: Path, meshes: Sequence[Any] = ()) -> Snapshot:
    # A rank verifies the files of shards as it comes to need them.
    manifest = verify(checkpoint, skip=lambda name: bool(meshes) and name.startswith(SHARDS))
    shards = ShardReader(checkpoint, manifest, meshes, is_verified=not meshes)
    decoder = Decoder(shards.make_target)
    if INTERNAL_FILE not in manifest.files:
        raise CheckpointError(f"{checkpoint} lists no {INTERNAL_FILE}, so it holds no position.")
    snapshot = Snapshot(
        run_id=manifest.run_id,
        step=manifest.step,
        epoch=manifest.epoch,
        ends_epoch=manifest.ends_epoch,
        metrics=manifest.metrics,
        hparams=manifest.hparams,
        state={name: read(checkpoint / file, decoder) for name, file in manifest.state.items()},
        internal=read(checkpoint / INTERNAL_FILE, decoder),
    )
    shards.fill_targets()
    return snapshot


def read(path: Path, decoder: Decoder) -> Any:
    # Entering a device slows every call to torch, so it is done only where it matters.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with on_cpu, safetensors.safe_open(path, "pt") as file:
            return decoder.decode(json.loads(file.metadata()[TREE_KEY]), file.get_tensor)
    except Exception as error:
        # Its checksum was right, so this is no damage, and falling back would only hide it.
        raise CheckpointError(
            f"{path} is whole but cannot be read: {error}. It may need a newer torch or plugin."
        ) from error


def _files(snapshot: Snapshot, rank: int, *, is_trial: bool = False) -> dict[str, TensorFile]:
    """Those that this rank writes, by name."""
    entries = {
        file: (f"state[{name!r}]", snapshot.state[name])
        for name, file in file_names(snapshot).items()
    }
    entries[INTERNAL_FILE] = "The state of a plugin or loader, at ", snapshot.internal
    files, sharded = encode(entries, is_trial=is_trial)
    if rank:
        files = {}
    if sharded:
        files[shard_file(rank)] = local_shards(sharded)
    return {name: file.in_file_order() for name, file in files.items()}
