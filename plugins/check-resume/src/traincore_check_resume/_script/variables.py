"""Looking at the variables of the user's script, a little way into each."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from traincore import redact
from traincore_check_resume._script.checksums import checksum
from traincore_check_resume._script.values import attributes, parts_of, summarize
from traincore_check_resume._trace import Variable, VariableValue

_MAX_DEPTH = 4
_MAX_PARTS = 300
"""For each variable. A model's modules count for neither limit."""
_OURS = ("traincore", "pluggy", "contextlib")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class ScriptVariables:
    """Make it inside a call from the script, whose package then counts as the user's."""

    def __init__(self) -> None:
        packages = (_package_of(str(frame.f_globals.get("__name__"))) for frame in _stack())
        self._package = next(name for name in packages if not name.startswith(_OURS))
        self._is_users_by_name: dict[str, bool] = {}

    def frames(self) -> list[tuple[str, str, int]]:
        return [(*_scope_of(frame), frame.f_lineno) for frame in self._frames()]

    def look(self, state: Mapping[str, Any]) -> dict[str, VariableValue]:
        """The locals and globals with their parts, but not the saved parameters and optimizers."""
        modules = [it for it in state.values() if isinstance(it, torch.nn.Module)]
        skipped = {id(it) for module in modules for it in torch.nn.Module.parameters(module)}
        skipped |= {id(it) for it in state.values() if isinstance(it, torch.optim.Optimizer)}
        # Each summary keeps its object alive, so that no other gets the same id.
        summaries = {id(it): (it, _summary(it)._replace(kind="saved")) for it in state.values()}
        found = {}
        for (file, function), names in self._scopes().items():
            for name, thing in names.items():
                for path, part in self._walk(thing, skipped):
                    if id(part) not in summaries:
                        summaries[id(part)] = part, _summary(part)
                    found[Variable(file, function, name, path).key] = summaries[id(part)][1]
        return found

    def look_at_locals(self) -> dict[str, VariableValue]:
        """The frames' own variables, without their parts."""
        return {
            Variable(*_scope_of(frame), name).key: _summary_with_items(thing)
            for frame in self._frames()
            for name, thing in _without_dunders(frame.f_locals).items()
        }

    def checksum(self, thing: Any) -> str:
        return checksum(*(repr((path, _summary(part))) for path, part in self._walk(thing)))

    def _frames(self) -> list[FrameType]:
        return [frame for frame in _stack() if self._is_users(frame.f_globals.get("__name__"))]

    def _scopes(self) -> dict[tuple[str, str], dict[str, Any]]:
        """The frames' locals and globals, and the globals of the user's modules that those name."""
        frames = self._frames()[::-1]  # of a recursive function, the innermost call is kept
        scopes = {_scope_of(frame): _without_dunders(frame.f_locals) for frame in frames}
        waiting = [(frame.f_code.co_filename, frame.f_globals) for frame in frames]
        waiting += self._modules_named_by(it for names in scopes.values() for it in names.values())
        seen = set()
        while waiting:
            file, names = waiting.pop()
            if file not in seen:
                seen.add(file)
                scopes[file, "<module>"] = _without_dunders(names)
                waiting += self._modules_named_by(list(names.values()))
        return scopes

    def _modules_named_by(self, things: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        for thing in things:
            kind = type(thing)
            if kind is ModuleType:
                name = vars(thing).get("__name__")
            else:
                name = (thing if kind is FunctionType or kind is type else kind).__module__
            if name != "__main__" and self._is_users(name) and name in sys.modules:
                names = attributes(sys.modules[name])
                yield str(names.get("__file__")), names

    def _walk(self, thing: Any, skipped: Container[int] = ()) -> Iterator[tuple[str, Any]]:
        """Breadth first, so that the limit leaves out the deepest parts."""
        waiting, seen, room = deque([("", thing, 0)]), set(), _MAX_PARTS
        while waiting:
            path, thing, depth = waiting.popleft()
            if id(thing) in skipped:
                continue
            yield path, thing
            if id(thing) in seen or depth == _MAX_DEPTH:
                continue
            seen.add(id(thing))
            is_module = issubclass(type(thing), torch.nn.Module)
            with suppress(Exception):  # another thread may change a container meanwhile
                for label, part in parts_of(thing, self._is_users):
                    if not is_module and (room := room - 1) < 0:
                        break
                    shown = redact(label) if label.startswith("['") else label
                    waiting.append((path + shown, part, depth + (not is_module)))

    def _is_users(self, module: Any) -> bool:
        if type(module) is not str:
            return False
        if module not in self._is_users_by_name:
            file = attributes(sys.modules.get(module)).get("__file__") or _STANDARD_LIBRARY
            is_library = file.startswith(_STANDARD_LIBRARY) or "-packages" in file
            is_ours = _package_of(module).startswith(_OURS)
            is_script = _package_of(module) == self._package
            self._is_users_by_name[module] = is_script or not (is_library or is_ours)
        return self._is_users_by_name[module]


def _summary(thing: Any) -> VariableValue:
    """An odd object must not end the script, which is judged by its state and history alone."""
    try:
        return summarize(thing)
    except Exception:
        return VariableValue("other", type(thing).__name__)


def _summary_with_items(thing: Any) -> VariableValue:
    if type(thing) is not list and type(thing) is not tuple:
        return _summary(thing)
    return _summary(thing)._replace(checksum=checksum(repr([*map(_summary, thing[:8])])))


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _scope_of(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_name


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _without_dunders(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: thing for name, thing in list(names.items()) if not name.startswith("__")}
