"""Counting epochs and passes, and finding a checkpoint's position among them after a resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from traincore._loop.approach import Approach
from traincore._loop.position import Position
from traincore._state.keeper import Keeper


@dataclass
class Trail:
    """The landmarks that a checkpoint keeps."""

    next_epoch: int = 0
    loops: int = 0
    """How many calls of `epochs` have begun."""
    left_loops: dict[int, int] = field(default_factory=dict)
    """Those that were left with `break`, each with the epoch that came next."""
    is_own_loop: bool = False
    """Whether the script's first training pass was outside `epochs`."""
    passes: int = 0
    """How many training passes have begun in this epoch."""
    epoch_step: int = 0
    epoch_generators: dict[str, Any] = field(default_factory=dict)
    """The generators at the start of this epoch."""
    pass_generators: dict[str, Any] = field(default_factory=dict)
    """The generators at the end of the latest training pass."""


@dataclass
class Route:
    position: Position
    keeper: Keeper
    approach: Approach | None
    """Set from a resume until the checkpoint's position is reached."""
    stop_if_asked: Callable[[], None]
    trail: Trail = field(default_factory=Trail)

    def skip_epochs(self, count: int, loop: int | None) -> bool:
        """Move past those of `count` epochs that were done before. Returns False for all."""
        approach, trail = self.approach, self.trail
        if approach is None:
            self.stop_if_asked()
            return True
        target, left_loops = approach.snapshot, approach.saved["trail"]["left_loops"]
        if loop is not None and loop in left_loops:
            approach.repeat_from_here()
            trail.next_epoch = trail.left_loops[loop] = left_loops[loop]
            return False
        trail.next_epoch = max(trail.next_epoch, min(count, target.epoch + target.ends_epoch))
        if target.ends_epoch and count > target.epoch:
            self.arrive()
        else:
            approach.repeat_from_here()
        return trail.next_epoch < count

    def is_new_epoch(self) -> bool:
        """Whether a pass outside `epochs`, which counts as one, is still to be run."""
        self.trail.is_own_loop |= not self.trail.loops
        is_new = self.skip_epochs(self.trail.next_epoch + 1, loop=None)
        if not is_new:
            self._skip_pass()
        return is_new

    def begin_epoch(self) -> None:
        position, trail = self.position, self.trail
        if self.approach is not None:
            saved = self.approach.saved["trail"]
            position.step = saved["epoch_step"]
            self.keeper.restore_generators(saved["epoch_generators"])
        position.epoch = trail.next_epoch
        trail.next_epoch, trail.passes, trail.epoch_step = position.epoch + 1, 0, position.step
        trail.epoch_generators = self.keeper.capture_generators()

    def begin_pass(self) -> bool:
        """Returns False for a training pass that was finished before."""
        self.trail.passes += 1
        if self.approach is None or self.trail.passes >= self.approach.saved["trail"]["passes"]:
            return True
        self._skip_pass()
        return False

    def end_pass(self) -> None:
        self.trail.pass_generators = self.keeper.capture_generators()

    def arrive(self) -> None:
        approach, self.approach = self.approach, None
        assert approach is not None
        self.position.step = approach.snapshot.step
        self.trail.pass_generators = approach.saved["trail"]["pass_generators"]
        approach.arrive()
        self.stop_if_asked()

    def _skip_pass(self) -> None:
        # So that the code just before the resumed pass draws what it drew.
        if self.approach is not None:
            self.keeper.restore_generators(self.approach.saved["trail"]["pass_generators"])
