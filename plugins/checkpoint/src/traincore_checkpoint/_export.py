"""Writing one entry of a checkpoint as an ordinary weights file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from traincore import CheckpointError, ConfigError, replace_atomically
from traincore_checkpoint import _contents as contents


def export(checkpoint: Path, entry: str, output: Path) -> list[str]:
    """Write the entry, and return the names of all that the checkpoint has."""
    state = contents.load(checkpoint).state
    if entry not in state:
        raise ConfigError(
            f"{checkpoint} has no entry {entry!r}. "
            f"Choose with --entry among: {', '.join(state) or 'nothing'}."
        )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(output) as partial:
            if output.suffix == ".safetensors":
                _save_safetensors(_named_tensors(state[entry], entry), partial)
            else:
                torch.save(state[entry], partial)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot write {output}: {error}.") from error
    return list(state)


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
    # Each is copied, because the safetensors library refuses tensors that share memory.
    return {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
