"""The three things that the plugin manager needs of pluggy, and that pluggy keeps private."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pluggy import HookCaller, HookImpl


def sort_implementations(caller: HookCaller, key: Callable[[HookImpl], Any]) -> None:
    """Reorder a hook's implementations. pluggy calls them from the last to the first."""
    caller._hookimpls[:] = sorted(caller._hookimpls, key=key)


def call_implementations(
    caller: HookCaller, implementations: Sequence[HookImpl], arguments: Mapping[str, object]
) -> Any:
    """Call a hook with only these implementations, through any call monitoring.

    pluggy's own `subset_hook_caller` needs hashable plugins, which dataclasses are not.
    """
    first_result = bool(caller.spec and caller.spec.opts.get("firstresult"))
    return caller._hookexec(caller.name, implementations, arguments, first_result)


def with_function(implementation: HookImpl, function: Callable[..., object]) -> HookImpl:
    """A copy of the implementation that calls another function with the same arguments."""
    changed = copy.copy(implementation)
    changed.function = function  # type: ignore[misc]
    return changed
