"""All of the plugin that relies on private or undocumented names of torch.

Each has a test in `test_monitor_compat.py` that fails when torch changes it.
"""

from torch import Tensor, nn
from torch.optim import Optimizer


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Whether one of the module's own buffers is part of its `state_dict`."""
    return name not in module._non_persistent_buffers_set


def pending_loss_scale(optimizer: Optimizer) -> tuple[Tensor | None, Tensor | int]:
    """The scale that the gradients still carry, if any, and whether they overflowed (not 0).

    A `GradScaler` sets these on a fused optimizer during its step, because such an optimizer
    unscales the gradients and skips an overflow by itself.
    """
    return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", 0)
