"""Finding the script's variables that differ where a difference first shows, most telling first."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from traincore_check_resume._command.source import ForStatement, is_only_reported, loop_at
from traincore_check_resume._command.start import Start, id_of
from traincore_check_resume._trace import Point, Variable, VariableValue

_PARTS_PER_VARIABLE = 3


@dataclass(frozen=True)
class Suspect:
    """A variable, or a part of one, that differs."""

    variable: Variable
    expected: VariableValue | None
    found: VariableValue | None
    holder: str
    """What should be saved for it, as the script would write that."""
    holder_kind: str
    """The kind of that value, or `counter` or `target` for a variable that the loop sets."""


@dataclass(frozen=True)
class Suspects:
    """Compares a start with the reference. What the control also differs in is left out."""

    reference: Start
    control: Start | None
    start: Start

    def at(self, point: Point, *, is_logged: bool) -> list[Suspect]:
        """At an epoch's end the harm is done, so the point before it is tried first."""
        points = self.start.points_of(point.run, point.rank)
        earlier = points[: points.index(point)]
        is_late = point.kind in ("epoch", "end") and not is_logged
        for each in [*earlier[-1:], point] if is_late else [point, *earlier[-1:]]:
            if id_of(each) in self.reference.points and (found := self._ranked(each, is_logged)):
                return found
        return []

    def unsaved_at(self, point: Point) -> list[str]:
        """The objects that differ, change during the run and could be saved, as a scheduler."""
        at_first = self._at_first(point)
        suspects = (it for it in self._variables(point) if it.holder_kind == "stateful")
        moving = (it for it in suspects if it.expected != at_first.get(it.variable.key))
        return list(dict.fromkeys(it.holder for it in moving))

    def inputs_at(self, point: Point) -> list[str]:
        """Which of `batch` and the global generators differ."""

        def inputs(start: Start | None) -> dict[str, str]:
            own = start and start.points.get(id_of(point))
            return {"batch": own.batch, **own.generators} if own else {}

        return list(_differing(inputs(self.reference), inputs(self.control), inputs(self.start)))

    def _at_first(self, point: Point) -> dict[str, VariableValue]:
        return self.reference.variables_at(self.reference.points_of(point.run, point.rank)[0])

    def _ranked(self, point: Point, is_logged: bool) -> list[Suspect]:
        at_first = self._at_first(point)
        suspects = [*self._loop_targets(point), *self._variables(point)]
        reported = {
            each.variable
            for each in suspects
            if each.holder_kind not in ("saved", "stateful")
            and is_only_reported(each.variable.file, each.variable.name)
        }
        if not is_logged:
            suspects = [each for each in suspects if each.variable not in reported] or suspects

        def rank(suspect: Suspect) -> tuple[bool, bool, bool, int]:
            variable = suspect.variable
            return (
                is_logged and variable not in reported,
                suspect.holder_kind != "counter",
                suspect.found != at_first.get(variable.key),  # it is back at its first value
                len(re.findall(r"[.\[]|'s ", variable.path)),
            )

        return _without_repeats(sorted(suspects, key=rank))

    def _variables(self, point: Point) -> Iterator[Suspect]:
        def variables(start: Start | None) -> dict[str, VariableValue]:
            own = start and start.points.get(id_of(point))
            return start.variables_at(own) if start and own else {}

        expected, found = variables(self.reference), variables(self.start)
        stale = {
            (*scope, name)
            for scope, loop in _loops(point).items()
            for name in (*loop.targets, *loop.overwritten)
        }
        differing = _differing(expected, variables(self.control), found)
        for key in differing:
            variable = Variable.from_key(key)
            root = variable._replace(path="").key
            # A variable that only one start has set was left by earlier steps, and is not read.
            if root not in expected or root not in found or variable[:3] in stale:
                continue
            if not any(outer in differing for outer in _containing(variable)):
                holder = _holder_of(variable, expected)
                yield Suspect(variable, expected.get(key), found.get(key), *holder)

    def _loop_targets(self, point: Point) -> Iterator[Suspect]:
        """The loop sets these after the step has begun, so they are read after its first batch."""

        def after(start: Start | None) -> dict[str, VariableValue]:
            own = start and start.points.get(id_of(point))
            return own.locals_after if own else {}

        expected, found = after(self.reference), after(self.start)
        differing = _differing(expected, after(self.control), found)
        has_same_batch = "batch" not in self.inputs_at(point)
        for scope, loop in _loops(point).items():
            for name in loop.targets:
                variable = Variable(*scope, name)
                if variable.key not in differing:
                    continue
                values = expected.get(variable.key), found.get(variable.key)
                if name == loop.counter:
                    yield Suspect(variable, *values, name, "counter")
                elif has_same_batch and name not in loop.reassigned:
                    yield Suspect(variable, *values, name, "target")


def _loops(point: Point) -> dict[tuple[str, str], ForStatement]:
    loops = {(file, function): loop_at(file, line) for file, function, line in point.frames}
    is_in_header = point.kind in ("step", "evaluation")
    return {scope: loop for scope, loop in loops.items() if loop and is_in_header}


def _differing(
    expected: Mapping[str, object], control: Mapping[str, object], found: Mapping[str, object]
) -> dict[str, None]:
    """The keys, in order."""
    return {
        key: None
        for key in (*expected, *found)
        if expected.get(key) != found.get(key)
        and (not control or expected.get(key) == control.get(key))
    }


def _holder_of(variable: Variable, values: Mapping[str, VariableValue]) -> tuple[str, str]:
    root = variable._replace(path="").key
    keys = [key for key in (*_containing(variable), variable.key) if key in values]
    if any(values[key].kind == "saved" for key in keys):
        return variable.name + variable.path, "saved"
    for key in keys:
        if values[key].kind in ("stateful", "generator"):
            return variable.name + Variable.from_key(key).path, values[key].kind
    if values[root].kind != "object":
        return variable.name, values[root].kind
    if not variable.path.startswith(".") or values[root].text in ("function", "type"):
        return variable.name + variable.path, "other"
    # An object that also holds the model, such as a trainer, should not be saved whole.
    if any(key.startswith(root) and it.kind == "saved" for key, it in values.items()):
        attribute = re.findall(r"\w+", variable.path)[0]
        return f'traincore.attributes({variable.name}, ["{attribute}"])', "object"
    return f"traincore.attributes({variable.name})", "object"


def _containing(variable: Variable) -> Iterator[str]:
    """The keys of the parts that lead to this one, from the whole variable on."""
    for separator in re.finditer(r"[.\[]|'s ", variable.path):
        yield variable._replace(path=variable.path[: separator.start()]).key


def _without_repeats(suspects: list[Suspect]) -> list[Suspect]:
    """One object may be reached by several names. Each variable also gets only a few lines."""
    kept, seen, lines = [], set(), Counter[tuple[str, ...]]()
    for suspect in suspects:
        variable, value = suspect.variable, suspect.expected or suspect.found
        is_distinctive = value is not None and value.kind in ("tensor", "generator")
        last_name = re.findall(r"\w+", variable.name + variable.path)[-1:]
        identity = suspect.expected, suspect.found, *([] if is_distinctive else last_name)
        if identity not in seen and lines[variable[:3]] < _PARTS_PER_VARIABLE:
            kept.append(suspect)
            lines[variable[:3]] += 1
        seen.add(identity)
    return kept
