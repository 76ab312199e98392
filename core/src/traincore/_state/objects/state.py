"""`attributes`, and the entry of a state that it returns."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from traincore._state import entries
from traincore._state.objects.capture import ObjectCapture, is_generator
from traincore._state.objects.classes import attributes_of, is_ordinary
from traincore._state.objects.layout import LONG, SCALARS, Subject, join
from traincore._state.objects.restore import ObjectRestore
from traincore._types.errors import StateError, suggest


class ObjectState:
    """Gives an ordinary object `state_dict` and `load_state_dict`."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._capture(is_first=True)

    def state_dict(self) -> dict[str, Any]:
        return self._capture(is_first=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ObjectRestore(self._subject, state).run()

    def generators(self) -> dict[str, Any]:
        """The random generators inside, by path. Long containers are not searched."""
        return {path: value for path, value in self._members() if is_generator(value)}

    def _capture(self, *, is_first: bool) -> dict[str, Any]:
        try:
            return ObjectCapture(self._subject, is_first=is_first).run()
        except RecursionError:
            raise StateError(
                f"{type(self._subject.root).__name__} nests too deeply to be stored. "
                "Keep linked objects in a list, and refer to them by index."
            ) from None

    def _members(self) -> Iterator[tuple[str, Any]]:
        subject = self._subject
        waiting, seen = list(subject.chosen(subject.root, "").items()), {id(subject.root)}
        for path, value in waiting:
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            yield path, value
            if isinstance(value, dict | list | tuple):
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                waiting += [(f"{path}[{k!r}]", v) for k, v in pairs] if len(value) <= LONG else []
            elif is_ordinary(type(value)) and not entries.has_state_dict(value):
                waiting += [(join(path, k), v) for k, v in subject.chosen(value, path).items()]


def attributes(
    obj: object, names: Iterable[str] | None = None, *, exclude: Iterable[str] = ()
) -> ObjectState:
    """Make state of an ordinary object: `state={"buffer": traincore.attributes(buffer)}`.

    Its attributes are restored in place, with the containers, generators and objects inside them.
    What cannot be stored, such as a function or an open file, raises `StateError`.

    Args:
        obj: An instance of a Python class. It may be a dataclass, or have `__slots__`.
        names: The attributes to keep. The default is all that the instance has at each save.
        exclude: Attributes to leave as they are. A nested one has dots: `"env.window"`.
    """
    kind = type(obj).__name__
    chosen, excluded = None if names is None else _names("names", names), _names("exclude", exclude)
    if chosen is None and (isinstance(obj, torch.nn.Module) or not is_ordinary(type(obj))):
        raise StateError(
            f"A {kind} is more than its attributes. Put it in state as it is or in a dict, "
            "or list the attributes to keep."
        )
    for name in chosen or ():
        if not hasattr(obj, name):
            raise StateError(
                f"{kind} has no attribute {name!r}.{suggest(name, attributes_of(obj))} "
                "If it is made later, set it to None first."
            )
    return ObjectState(Subject(obj, chosen, frozenset(excluded)))


def _names(argument: str, names: Any) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise StateError(f"{argument} must be a list of attributes' names, but it is {names!r}.")
    return listed
