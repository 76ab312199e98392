"""Which objects the script had made before its loops began.

This is the one place where the core looks beyond what it was given. After a single pass, a loader
that was made before the loops must get its state back, and one that is made in every epoch must
not. Nothing in the loader tells the two apart, and a check could only report a wrong guess.
"""

import inspect
from collections.abc import Collection
from types import ModuleType

from traincore._data import traversal
from traincore._data.states import reference_to

_OBJECTS_SEARCHED = 20_000  # from the nearest function; each caller gets half as many
_FEWEST_OBJECTS_SEARCHED = 200


class ExistingObjects:
    """The objects of some types that the variables of the calling code lead to at one moment."""

    def __init__(self, type_names: Collection[str] = ()) -> None:
        self._references = {}
        frame, limit = inspect.currentframe() if type_names else None, _OBJECTS_SEARCHED
        while frame is not None:
            if not frame.f_globals.get("__name__", "").startswith(("traincore.", "contextlib")):
                variables = [*frame.f_locals.items(), *frame.f_globals.items()]
                for _, thing in traversal.walk(_with_members(variables), limit):
                    if type(thing).__name__ in type_names:
                        self._references[id(thing)] = reference_to(thing)
                limit = max(limit // 2, _FEWEST_OBJECTS_SEARCHED)
            frame = frame.f_back

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self._references and self._references[id(thing)]() is thing


def _with_members(variables: list[traversal.Member]) -> list[traversal.Member]:
    """Add the data in modules, for a script that uses `data.train_loader`."""
    modules = [thing for _, thing in variables if type(thing) is ModuleType]
    members = [member for module in modules for member in traversal.data_in(module).items()]
    return variables + [(name, thing) for name, thing in members if not callable(thing)]
