"""The checkpoint store: verified checkpoints, saved in the background and rotated.

`_plugin` holds the options and the hooks. A save goes from `_store` through `_contents` (state to
files) to `_directory` (the commit), and `_retention` says what stays. `_reading` opens and
verifies a checkpoint, `_mirror` copies a run to object storage, and `cli` has the commands.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from traincore_checkpoint._pins import pin, unpin
    from traincore_checkpoint._plugin import Checkpoints

__all__ = ["Checkpoints", "pin", "unpin"]


def __getattr__(name: str) -> Any:
    # The plugin is imported on use, so that listing and verifying need not import torch.
    if name == "Checkpoints":
        from traincore_checkpoint._plugin import Checkpoints

        return Checkpoints
    if name in ("pin", "unpin"):
        return getattr(import_module(f"{__name__}._pins"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
