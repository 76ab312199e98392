"""One start of the script, as its trace and its output tell it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from traincore_check_resume._plan import Kill
from traincore_check_resume._trace import (
    Closed,
    Message,
    Opened,
    Point,
    Redacted,
    VariableValue,
    output_lines,
)

M = TypeVar("M", bound=Message)
PointId = tuple[str, int, str]

_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)")


def id_of(point: Point) -> PointId:
    return point.run, point.rank, point.key


@dataclass(kw_only=True)
class Start:
    """If it was neither killed nor hung, it has an exit code."""

    folders: Path
    output: Path
    follows: Kill | None
    """The kill that it resumes from."""
    kill: Kill | None
    """The kill that was planned for it."""
    messages: list[Message] = field(default_factory=list)
    was_killed: bool = False
    has_hung: bool = False
    exit_code: int | None = None

    def all(self, kind: type[M]) -> Iterator[M]:
        return (message for message in self.messages if isinstance(message, kind))

    @cached_property
    def points(self) -> dict[PointId, Point]:
        return {id_of(point): point for point in self.all(Point)}

    @cached_property
    def runs(self) -> dict[str, Opened]:
        """The first opening of each run."""
        runs: dict[str, Opened] = {}
        for opened in self.all(Opened):
            runs.setdefault(opened.run, opened)
        return runs

    @property
    def has_failed(self) -> bool:
        return self.has_hung or bool(self.exit_code)

    @property
    def has_finished_its_runs(self) -> bool:
        closed = sum(not each.has_failed for each in self.all(Closed))
        return closed == len(list(self.all(Opened))) > 0

    def was_cut(self, run: str) -> bool:
        """Whether the limit on steps ended the run."""
        return any(each.was_cut and each.run == run for each in self.all(Closed))

    def points_of(self, run: str, rank: int = 0) -> list[Point]:
        return [it for it in self.points.values() if (it.run, it.rank) == (run, rank)]

    def on_every_rank(self, point: Point) -> list[Point]:
        same = (it for it in self.points.values() if (it.run, it.key) == (point.run, point.key))
        return sorted(same, key=lambda it: it.rank)

    def variables_at(self, point: Point) -> dict[str, VariableValue]:
        variables: dict[str, VariableValue | None] = {}
        for message in self.messages:
            if (message.run, message.rank) == (point.run, point.rank):
                if isinstance(message, Opened):
                    variables = {}
                elif isinstance(message, Point):
                    variables |= message.variables
            if message is point:
                break
        return {key: value for key, value in variables.items() if value is not None}

    def output_lines(self) -> list[str]:
        redacted = {index: text for each in self.all(Redacted) for index, text in each.lines}
        return [redacted.get(index, line) for index, line in enumerate(output_lines(self.output))]

    def error(self) -> str:
        """The line that names the last exception in the output, or else the exit code."""
        lines = (line for line in self.output_lines() if "ChildFailedError" not in line)
        errors = [found[1] for line in lines if (found := _EXCEPTION.match(line))]
        return errors[-1] if errors else f"The exit code was {self.exit_code}."
