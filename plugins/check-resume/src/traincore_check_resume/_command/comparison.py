"""Finding the first difference between the unbroken start and another, in state or history."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import traincore
from traincore_check_resume._command.start import Start
from traincore_check_resume._trace import Point

_NAMES_SHOWN = 3
# Two unbroken starts may agree by chance on a coarse clock, or on the memory in use.
_MEASUREMENT = re.compile(r"(^|[\W_])(time|elapsed|eta|duration|seconds?|secs?|ms|[mg]i?b)$", re.I)


class Logged(NamedTuple):
    """One value of a history."""

    step: int
    epoch: int
    text: str


History = dict[str, list[Logged]]
"""The values by full name."""


@dataclass(frozen=True, kw_only=True)
class TraceDifference:
    """Something that one start did and the other did not."""

    run: str
    step: int
    what: str
    point: Point | None = None
    """The other start's point at which it shows, if there is one."""
    is_logged: bool = False
    names: tuple[str, ...] = ()
    """The parts of the state, or the logged name, that differ."""


@dataclass
class Comparison:
    """Compares other starts with `reference`."""

    reference: Start
    ignored: set[tuple[str, str]] = field(default_factory=set)
    """The clocks and the like, each as a run and a name in its state or history."""

    def __post_init__(self) -> None:
        self._histories = {run: _history(self.reference, run) for run in self.reference.runs}

    def first_difference(self, start: Start) -> TraceDifference | None:
        found = [*self.in_state(start), *self.in_history(start)]
        runs = list(self.reference.runs)
        # A step's state comes before what it logs. What an epoch's end does to the state follows.
        return min(found, key=lambda it: (runs.index(it.run), it.step, _order(it)), default=None)

    def in_state(self, start: Start) -> Iterator[TraceDifference]:
        for point_id, point in start.points.items():
            if point.run not in self.reference.runs:
                continue
            what, names = "", tuple[str, ...]()
            if (expected := self.reference.points.get(point_id)) is None:
                if point.kind in ("step", "epoch"):
                    what = f"only one of them has {_describe(point)}"
            elif (point.epoch, point.batches) != (expected.epoch, expected.batches):
                what = f"it is {_position(point)}, and not {_position(expected)}"
            elif names := self._differing_state(expected, point):
                what = f"the state differs in {listed(names)}"
            if what:
                yield TraceDifference(
                    run=point.run, step=point.step, what=what, point=point, names=names
                )

    def in_history(self, start: Start) -> Iterator[TraceDifference]:
        """The history of a start that was killed is compared as far as it goes."""
        for run in (run for run in self._histories if run in start.runs):
            expected, history = self._histories[run], _history(start, run)
            for name in (name for name in expected | history if (run, name) not in self.ignored):
                for old, new in zip_longest(expected.get(name, ()), history.get(name, ())):
                    if old != new and (new is not None or not start.was_killed):
                        yield _logged_difference(start, run, name, old, new)
                        break

    def first_missing(self, passed: Container[tuple[str, int, str]]) -> TraceDifference | None:
        for point_id, point in self.reference.points.items():
            if point.kind in ("step", "epoch") and point_id not in passed:
                what = f"the script ends without {_describe(point)}"
                return TraceDifference(run=point.run, step=point.step, what=what)
        return None

    def has_trained(self, run: str) -> bool:
        """Whether any tensor in the run's state changed."""
        states = (point.state.items() for point in self.reference.points_of(run) if point.state)
        tensors = {item for state in states for item in state if item[1].startswith("tensor")}
        return len(tensors) > len(dict(tensors))

    def is_clock_in_state(self, difference: TraceDifference) -> bool:
        """Whether only Python floats differ, while the model trains."""
        if difference.point is None or not difference.names:
            return False
        kinds = {
            difference.point.state.get(name, "").partition(" ")[0] for name in difference.names
        }
        return kinds == {"float"} and self.has_trained(difference.run)

    def _differing_state(self, expected: Point, point: Point) -> tuple[str, ...]:
        return tuple(
            name
            for name in expected.state | point.state
            if expected.state.get(name) != point.state.get(name)
            and (point.run, name) not in self.ignored
        )


def is_measurement(difference: TraceDifference) -> bool:
    """Whether it is in a logged value that is named as a time or an amount of memory."""
    return difference.is_logged and bool(_MEASUREMENT.search(difference.names[0]))


def listed(names: tuple[str, ...] | list[str], limit: int = _NAMES_SHOWN) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _order(difference: TraceDifference) -> int:
    is_step = difference.point is not None and difference.point.kind == "step"
    return 1 if difference.is_logged else 0 if is_step else 2


def _history(start: Start, run: str) -> History:
    history: History = defaultdict(list)
    for record in traincore.iter_history(start.folders / run):
        for name, value in record.scalars.items():
            logged = Logged(record.step, record.epoch, repr(value))  # in which NaN equals NaN
            history[traincore.join_name(record.phase, name)].append(logged)
    return history


def _logged_difference(
    start: Start, run: str, name: str, old: Logged | None, new: Logged | None
) -> TraceDifference:
    first = min(each for each in (old, new) if each is not None)
    if old is not None and new is not None and old[:2] == new[:2]:
        what = f"{name} is logged as {new.text}, and not as {old.text}"
    else:
        what = f"{name} is {'missing from' if first is old else 'logged once more in'} the history"
    phase = traincore.split_name(name)[0]
    kind = {"train": "step", "epoch": "epoch", "run": "end"}.get(phase, "evaluation")
    later = [point for point in start.points_of(run) if point.step >= first.step]
    point = min(later, key=lambda it: (it.step, it.kind != kind), default=None)
    return TraceDifference(
        run=run, step=first.step, what=what, point=point, is_logged=True, names=(name,)
    )


def _describe(point: Point) -> str:
    return f"step {point.step}" if point.kind == "step" else f"the end of epoch {point.epoch} here"


def _position(point: Point) -> str:
    return f"batch {point.batches - 1} of epoch {point.epoch}"
