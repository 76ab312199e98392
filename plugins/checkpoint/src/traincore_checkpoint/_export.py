"""Writing one entry of a checkpoint as an ordinary weights file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import traincore
from traincore import CheckpointError, ConfigError, TensorParts, replace_atomically, warn
from traincore_checkpoint import _contents as contents
from traincore_checkpoint._reading import read_manifest
from traincore_checkpoint._shards import is_per_rank
from traincore_checkpoint._subclasses import UnimportedTensor


def export(checkpoint: Path, entry: str, output: Path) -> list[str]:
    """Write the entry, and return the names of all that the checkpoint has."""
    snapshot = None
    if any(map(is_per_rank, read_manifest(checkpoint).files)):
        state = traincore.load(checkpoint, store="checkpoint").state  # it joins the ranks' parts
    else:
        state = dict((snapshot := contents.load(checkpoint)).state)
    if entry not in state:
        raise ConfigError(
            f"{checkpoint} has no entry {entry!r}. "
            f"Choose with --entry among: {', '.join(state) or 'nothing'}."
        )
    if snapshot is not None and snapshot.complete is not None:
        state[entry] = _without_skipped(state[entry], entry)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(output) as partial:
            if output.suffix == ".safetensors":
                _save_safetensors(_named_tensors(state[entry], entry), partial)
            else:
                torch.save(_without_unimported(state[entry]), partial)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot write {output}: {error}.") from error
    return list(state)


def _without_skipped(weights: Any, entry: str) -> Any:
    skipped: list[object] = []

    def visit(value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_meta:
            skipped.append(value)
            return None
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        for key, item in list(value.items()) if isinstance(value, dict) else ():
            value[key] = visit(item)
            if value[key] is None and item is not None:
                del value[key]
        return value

    weights = visit(weights)
    if skipped and (weights is None or (isinstance(weights, dict) and not weights)):
        raise ConfigError(f'state[{entry!r}] is all frozen, and frozen="skip" stored none of it.')
    if skipped:
        warn(
            f'the file lacks the {len(skipped)} frozen tensors that frozen="skip" did not store. '
            "Build the model as the script does, and load the file with strict=False."
        )
    return weights


def _without_unimported(tree: Any) -> Any:
    """A .pt file can hold a tensor subclass only if its class is imported."""
    missing: set[str] = set()

    def visit(value: Any) -> Any:
        if isinstance(value, UnimportedTensor):
            missing.add(value.missing_class.partition(":")[0])
            return _inner_tensors(value)
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = visit(item)
        return value

    tree = visit(tree)
    if missing:
        options = " ".join(f"--import {module}" for module in sorted(missing))
        warn(f"each tensor subclass is written as a dict of its parts. To keep it, add {options}.")
    return tree


def _inner_tensors(tensor: torch.Tensor, name: str = "") -> dict[str, torch.Tensor]:
    """The plain tensors that make up any tensor, under names such as `weight.scale`."""
    if (parts := TensorParts.of(tensor)) is None:
        return {name: tensor}
    found = {} if parts.data.is_meta else {name: parts.data}
    for key, value in parts.attributes.items():
        if isinstance(value, torch.Tensor):
            found |= _inner_tensors(value, f"{name}.{key}" if name else key)
    return found


def _save_safetensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    # The library makes its file private to the owner. An empty file shows what the umask allows.
    path.touch()
    mode = path.stat().st_mode
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    if path.stat().st_mode != mode:  # some filesystems refuse any chmod
        path.chmod(mode)


def _named_tensors(weights: object, entry: str) -> dict[str, torch.Tensor]:
    if isinstance(weights, torch.Tensor):
        weights = {entry: weights}
    if not isinstance(weights, Mapping) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) and value.layout is torch.strided
        for key, value in weights.items()
    ):
        raise ConfigError(f"state[{entry!r}] holds more than named tensors. Export it as .pt.")
    plain = (item for key, value in weights.items() for item in _inner_tensors(value, key).items())
    # Each is copied, because the safetensors library refuses tensors that share memory.
    return {k: v.clone(memory_format=torch.contiguous_format) for k, v in plain}
