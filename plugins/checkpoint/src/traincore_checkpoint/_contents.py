"""A snapshot as files, and files as a snapshot."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash

from traincore import CheckpointError, Snapshot
from traincore_checkpoint import _tensor_file as tensor_file
from traincore_checkpoint._decoding import Decoder
from traincore_checkpoint._encoding import encode
from traincore_checkpoint._manifest import FileSum, Writers, verify
from traincore_checkpoint._shards import SHARDS, ShardReader, local_shards, shard_file
from traincore_checkpoint._staging import Staging
from traincore_checkpoint._tensor_file import Layout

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
    for layout, _ in _lay_out(snapshot, 0, is_trial=True).values():
        layout.header()


def staged_writers(snapshot: Snapshot, rank: int, staging: Staging) -> Writers:
    """Copy the state now. The writers may then run on any thread."""
    files = _lay_out(snapshot, rank)
    bodies = staging.copy({file: (layout.slots, t) for file, (layout, t) in files.items()})
    return {
        file: partial(_write_staged, layout, bodies[file]) for file, (layout, _) in files.items()
    }


def live_writers(snapshot: Snapshot, rank: int) -> Writers:
    """Writers that read the live tensors, and so must run before training goes on."""
    return {file: partial(_write_live, *laid) for file, laid in _lay_out(snapshot, rank).items()}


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
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
            return decoder.decode(
                json.loads(file.metadata()[tensor_file.TREE_KEY]), file.get_tensor
            )
    except Exception as error:
        # Its checksum was right, so this is no damage, and falling back would only hide it.
        raise CheckpointError(
            f"{path} is whole but cannot be read: {error}. It may need a newer torch or plugin."
        ) from error


def _lay_out(
    snapshot: Snapshot, rank: int, *, is_trial: bool = False
) -> dict[str, tuple[Layout, list[torch.Tensor]]]:
    entries = {
        file: (f"state[{name!r}]", snapshot.state[name])
        for name, file in file_names(snapshot).items()
    }
    entries[INTERNAL_FILE] = "The state of a plugin or loader, at ", snapshot.internal
    by_file, sharded = encode(entries, is_trial=is_trial)
    if rank:
        by_file = {}
    if sharded:
        by_file[shard_file(rank)] = local_shards(sharded)
    files = {}
    for file, encoded in by_file.items():
        tensors = tensor_file.in_file_order(encoded.tensors)
        slots = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
        files[file] = (
            Layout(entries.get(file, ["The sharded state"])[0], encoded.tree, slots),
            list(tensors.values()),
        )
    return files


def _write_staged(layout: Layout, body: memoryview, path: Path) -> FileSum:
    return tensor_file.write_staged_file(path, layout.header(), body)


def _write_live(layout: Layout, tensors: list[torch.Tensor], path: Path) -> FileSum:
    return tensor_file.write_file(path, chain([layout.header()], tensor_file.bytes_of(tensors)))
