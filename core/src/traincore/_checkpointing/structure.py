"""Warning, at a save, of a model that the script will not be able to restore."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from traincore._state import entries
from traincore._state.modules import bare_parameters
from traincore._utils.messages import WarnOnce

_KEYS_SHOWN = 3


class StructureCheck:
    """Compares each module's keys and parameters' shapes with those that the script built.

    A resume builds the same, and a checkpoint with others does not load into it.
    """

    def __init__(self) -> None:
        self._as_built: dict[str, dict[str, tuple[int, ...] | None]] = {}
        self._warnings = WarnOnce()

    def note(self, name: str, thing: object) -> None:
        """Call as an entry joins the state."""
        if isinstance(thing, nn.Module) and name not in self._as_built:
            # A module may resize its buffers as it loads, and a lazy parameter has no shape yet.
            fixed = {k for k, each in bare_parameters(thing).items() if type(each) is nn.Parameter}
            self._as_built[name] = {
                key: getattr(value, "shape", None) if key in fixed else None
                for key, value in entries.capture({name: thing})[name].items()
            }

    def check(self, contents: Mapping[str, Any]) -> None:
        """Call with what is about to be saved."""
        for name, shapes in self._as_built.items():
            if changed := _changed_keys(shapes, contents[name]):
                self._warnings.warn(
                    name,
                    f"a resume will fail: state[{name!r}] has gained, lost or resized "
                    f"{', '.join(changed[:_KEYS_SHOWN])} since the run was entered, so its "
                    "checkpoints do not fit the model that the script builds. Build the model in "
                    "its final form before the Run.",
                )


def _changed_keys(built: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """Those that were gained or lost, or else those that were resized."""
    values: Iterable[Any] = saved.values()
    if list(built) != list(saved):  # much faster than comparing them as sets
        # A resume restores pruning, which replaces a key with two others.
        pruned = [key for key in built.keys() - saved.keys() if f"{key}_mask" in saved]
        expected = {key + suffix for key in pruned for suffix in ("", "_orig", "_mask")}
        if changed := (saved.keys() ^ built.keys()) - expected:
            return sorted(changed)
        values = map(saved.get, built)
    pairs = zip(built.items(), values, strict=True)
    return [key for (key, shape), now in pairs if shape and now is not None and shape != now.shape]
