"""Puts a model in training mode, but for the parts that the user froze with `.eval()`."""

from collections.abc import Iterator

from torch import nn

from traincore._recipes.models import unwrap


class TrainingMode:
    """Reads the frozen parts anew for each epoch, since a hook or a resume may have set them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._frozen_at_start = _frozen_parts(model) or []

    def apply(self) -> None:
        frozen = _frozen_parts(self._model)
        self._model.train()
        for part in self._frozen_at_start if frozen is None else frozen:
            part.eval()


def _frozen_parts(model: nn.Module) -> list[nn.Module] | None:
    """None if the whole model is in evaluation mode, which tells nothing about its parts."""
    root = unwrap(model)[-1]
    leaves = (each for each in root.modules() if next(each.children(), None) is None)
    if not root.training or not any(each.training for each in leaves):
        return None
    return list(filter(_is_frozen, _outermost_in_eval_mode(root)))


def _outermost_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _outermost_in_eval_mode(child) if child.training else [child]


def _is_frozen(part: nn.Module) -> bool:
    """`from_pretrained` also leaves a backbone in evaluation mode, and that one is to train."""
    if any(each.training for each in part.modules()):  # it got new layers after its `eval`
        return False
    is_trained = any(each.requires_grad for each in part.parameters())
    return not (is_trained and hasattr(part, "from_pretrained"))
