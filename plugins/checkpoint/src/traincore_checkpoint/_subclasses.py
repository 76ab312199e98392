"""Storing tensor subclasses, and the enums and dataclasses in their attributes, by class name.

Loading imports nothing and calls no constructor. It looks a name up among the modules that the
script has imported, and accepts only a class of the expected kind.
"""

import dataclasses
import enum
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from traincore import CheckpointError, TensorParts


class UnimportedTensor(torch.Tensor):
    """Takes the place of a saved tensor whose class is not imported. It has the same attributes."""

    missing_class: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        next(value for value in values if isinstance(value, cls)).refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"UnimportedTensor({self.missing_class}, shape={tuple(self.shape)})"

    def refuse(self) -> NoReturn:
        module, _, name = self.missing_class.partition(":")
        raise CheckpointError(
            f"A saved tensor needs the class {name} of {module}, and loading never imports. "
            f"Import {module} before the checkpoint is loaded."
        )


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def why_not_storable(cls: type) -> str | None:
    """Why an instance of a tensor subclass, or of a class in its attributes, cannot be stored."""
    is_data = issubclass(cls, torch.Tensor | enum.Enum) or dataclasses.is_dataclass(cls)
    if not (is_data or (issubclass(cls, tuple) and hasattr(cls, "_fields"))):
        return f"it is a {cls.__qualname__}"
    # With these, a forged checkpoint could have an object act on values of its choice.
    if any(name in vars(base) for base in cls.__mro__ for name in ("__call__", "__del__")):
        return f"it is a {cls.__qualname__}, which has __call__ or __del__"
    if _imported(class_name(cls)) is not cls:
        return f"its class {cls.__qualname__} is not at the top level of a module"
    return None


def fields_of(value: Any) -> dict[str, Any]:
    """The contents of an enum's member, a named tuple or a dataclass."""
    if isinstance(value, enum.Enum):
        return {"name": value.name}
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})


def make_object(name: str, fields: Mapping[str, Any]) -> Any:
    """The inverse of `fields_of`. The fields stay a dict if the class is not imported."""
    if (cls := _find(name)) is None:
        return fields
    if issubclass(cls, enum.Enum):
        return cls.__members__[fields["name"]]
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[key] for key in cls._fields])  # type: ignore[attr-defined]
    value: Any = object.__new__(cls)
    if hasattr(value, "__dict__"):
        vars(value).update(fields)
    else:
        for key in (each.name for each in dataclasses.fields(value)):
            object.__setattr__(value, key, fields[key])
    return value


def make_tensor(
    name: str, data: torch.Tensor, attributes: Mapping[str, Any], inner_classes: list[str]
) -> torch.Tensor:
    """An `UnimportedTensor` if its class, or one of those in its attributes, is not imported."""
    if missing := [each for each in (name, *inner_classes) if _find(each) is None]:
        attributes = {**attributes, "missing_class": missing[0]}
        return TensorParts(UnimportedTensor, data, attributes).build()
    if (cls := _find(name)) is None or not issubclass(cls, torch.Tensor):
        raise ValueError(f"{name[:100]} is no tensor class")
    return TensorParts(cls, data, attributes).build()


def _find(name: str) -> type | None:
    if (cls := _imported(name)) is not None and why_not_storable(cls):
        raise ValueError(f"it names the class {name[:100]}, which loading never makes")
    return cls


def _imported(name: str) -> type | None:
    """Reads namespaces directly, because a module's `__getattr__` may import."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        namespace = vars(found) if isinstance(found, type) else _namespace(found)
        found = namespace.get(part)
    return found if isinstance(found, type) else None


def _namespace(module: object) -> Mapping[str, Any]:
    is_module = issubclass(type(module), type(sys))
    return object.__getattribute__(module, "__dict__") if is_module else {}
