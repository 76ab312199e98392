"""The open epoch and passes, and ending those that the user's code left with `break`.

A generator cannot tell `break` from an exception, so it only marks its frame as left. The next
call into the run shows that the script goes on, and ends the frame properly.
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
    """The stack of open frames, innermost last."""

    def __init__(self) -> None:
        self.frames: list[OpenLoop] = []
        self.has_left_frames = False

    @contextmanager
    def open(
        self,
        level: Level,
        end_early: Callable[[], None],
        on_leave: Callable[[], None] | None = None,
    ) -> Iterator[OpenLoop]:
        frame = OpenLoop(level, end_early, on_leave)
        self.frames.append(frame)
        try:
            yield frame
        except BaseException:
            if frame in self.frames:
                frame.was_left = self.has_left_frames = True
                if on_leave is not None:
                    on_leave()
            raise
        self.frames.remove(frame)

    def end_left_frames(self) -> None:
        """End the frames that were left, and those inside them."""
        self.has_left_frames = False
        while any(frame.was_left for frame in self.frames):
            self._end_innermost()

    def end_frames_from(self, level: Level) -> None:
        """End the frames of this level and deeper, though the script may still hold their loops."""
        self.end_left_frames()
        while self.frames and self.frames[-1].level >= level:
            self._end_innermost()

    def return_to(self, frame: OpenLoop) -> None:
        """This frame's loop goes on, so end the frames inside it."""
        if frame not in self.frames:
            raise ConfigError(
                "This loop was ended by the start of another, or by the end of its epoch or run. "
                "Only an evaluation can be inside a pass. To draw from two loaders at once, "
                "use run.train(zip(a, b))."
            )
        while self.frames[-1] is not frame:
            self._end_innermost()

    def _end_innermost(self) -> None:
        frame = self.frames.pop()
        if frame.on_leave is not None and not frame.was_left:
            frame.on_leave()
        frame.end_early()
