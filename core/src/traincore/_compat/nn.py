"""The private names of `torch.nn` and `torch.compile` that the ready-made loops rely on."""

from torch import nn

from traincore._compat.modules import COMPILED


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped to make this one, or None if it is no such wrapper.

    The wrapper's class is not imported, because importing it takes seconds.
    """
    return dict(module.named_children()).get(COMPILED)


def is_loss_module(thing: object) -> bool:
    """Whether it is one of torch's criteria, such as `nn.CrossEntropyLoss`."""
    return isinstance(thing, nn.modules.loss._Loss)
