"""The open epoch and passes, and ending those that the user's code left with `break`.

A generator cannot tell `break` from an exception, so its `finally` only marks it as left. The
next call into the run shows that the script goes on, and ends it properly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from traincore._types.errors import ConfigError


class Level(IntEnum):
    EPOCH = 0
    TRAINING = 1
    EVALUATION = 2


@dataclass(slots=True, eq=False)
class Frame:
    level: Level
    end_early: Callable[[], None]
    was_left: bool = False


class Nesting:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.has_left_frames = False

    @contextmanager
    def open(self, level: Level, end_early: Callable[[], None]) -> Iterator[Frame]:
        frame = Frame(level, end_early)
        self.frames.append(frame)
        try:
            yield frame
        except BaseException:
            frame.was_left = self.has_left_frames = True
            raise
        self.frames.remove(frame)

    def settle(self) -> None:
        """End what was left, with all that is inside it."""
        self.has_left_frames = False
        while any(frame.was_left for frame in self.frames):
            self.frames.pop().end_early()

    def make_room_for(self, level: Level) -> None:
        """A loop that starts ends any other of its level, though the script may still hold it."""
        self.settle()
        while self.frames and self.frames[-1].level >= level:
            self.frames.pop().end_early()

    def return_to(self, frame: Frame) -> None:
        """A loop goes on, so those inside it are over."""
        if frame not in self.frames:
            raise ConfigError(
                "This loop was ended by the start of another, or by the end of its epoch or run. "
                "Only an evaluation can be inside a pass. To draw from two loaders at once, "
                "use run.train(zip(a, b))."
            )
        while self.frames[-1] is not frame:
            self.frames.pop().end_early()
