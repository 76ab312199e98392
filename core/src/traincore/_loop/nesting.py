"""The open epoch and passes, and ending those that the user's code left with `break`.

A generator cannot tell `break` from an exception, so it only marks the loop as left. The next
call into the run shows that the script goes on, and ends the loop properly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from traincore._types.errors import ConfigError


class Level(IntEnum):
    """How deep a loop lies. A loop can only be inside those of lower levels."""

    EPOCH = 0
    TRAINING = 1
    EVALUATION = 2


@dataclass(slots=True, eq=False)
class OpenLoop:
    """One open epoch or pass."""

    level: Level
    end_early: Callable[[], None]
    on_leave: Callable[[], None] | None
    """Called before `end_early`, and if possible before the code that follows the `break`."""
    was_left: bool = False


class Nesting:
    """The stack of open loops, innermost last."""

    def __init__(self) -> None:
        self.open_loops: list[OpenLoop] = []
        self.has_left_loops = False

    @contextmanager
    def open(
        self,
        level: Level,
        end_early: Callable[[], None],
        on_leave: Callable[[], None] | None = None,
    ) -> Iterator[OpenLoop]:
        open_loop = OpenLoop(level, end_early, on_leave)
        self.open_loops.append(open_loop)
        try:
            yield open_loop
        except BaseException:
            if open_loop in self.open_loops:
                open_loop.was_left = self.has_left_loops = True
                if on_leave is not None:
                    on_leave()
            raise
        self.open_loops.remove(open_loop)

    def end_left_loops(self) -> None:
        """End the loops that were left, and those inside them."""
        self.has_left_loops = False
        while any(open_loop.was_left for open_loop in self.open_loops):
            self._end_innermost()

    def end_loops_from(self, level: Level) -> None:
        """End the loops of this level and deeper, even if the script still holds them."""
        self.end_left_loops()
        while self.open_loops and self.open_loops[-1].level >= level:
            self._end_innermost()

    def return_to(self, open_loop: OpenLoop) -> None:
        """This loop goes on, so end the loops inside it."""
        if open_loop not in self.open_loops:
            raise ConfigError(
                "This loop was ended by the start of another, or by the end of its epoch or run. "
                "Only an evaluation can be inside a pass. To draw from two loaders at once, "
                "use run.train(zip(a, b))."
            )
        while self.open_loops[-1] is not open_loop:
            self._end_innermost()

    def _end_innermost(self) -> None:
        open_loop = self.open_loops.pop()
        if open_loop.on_leave is not None and not open_loop.was_left:
            open_loop.on_leave()
        open_loop.end_early()
