"""Verified checkpoints, saved in the background and rotated."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from traincore_checkpoint._plugin import Checkpoints

__all__ = ["Checkpoints"]


def __getattr__(name: str) -> Any:
    # Loaded on use, so that listing and verifying checkpoints need not import torch.
    if name == "Checkpoints":
        from traincore_checkpoint._plugin import Checkpoints

        return Checkpoints
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
