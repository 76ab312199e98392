"""One entry of a checkpoint as an ordinary weights file."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from traincore import CheckpointError, ConfigError
from traincore_checkpoint import _contents as contents


def export(checkpoint: Path, entry: str, output: Path) -> None:
    state = contents.load(checkpoint).state
    if entry not in state:
        raise ConfigError(
            f"{checkpoint} has no entry {entry!r}. "
            f"Choose with --entry among: {', '.join(state) or 'nothing'}."
        )
    partial = output.with_name(f".{output.name}.partial")
    try:
        if output.suffix == ".safetensors":
            safetensors.torch.save_file(
                _only_tensors(state[entry], entry), partial, {"format": "pt"}
            )
        else:
            torch.save(state[entry], partial)
        partial.replace(output)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot write {output}: {error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _only_tensors(weights: object, entry: str) -> dict[str, torch.Tensor]:
    if not isinstance(weights, Mapping) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) and value.layout is torch.strided
        for key, value in weights.items()
    ):
        raise ConfigError(f"state[{entry!r}] holds more than named tensors. Export it as .pt.")
    # Each a copy, because the format has no shared tensors.
    return {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
