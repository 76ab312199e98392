"""Counting epochs and passes, and finding a checkpoint's position among them after a resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from traincore._loop.fast_forward import FastForward
from traincore._state.registry import StateRegistry
from traincore._types.position import Position


@dataclass
class LoopProgress:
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
class PassCounter:
    position: Position
    registry: StateRegistry
    fast_forward: FastForward | None
    """Set from a resume until the checkpoint's position is reached."""
    stop_if_asked: Callable[[], None]
    progress: LoopProgress = field(default_factory=LoopProgress)

    def skip_epochs(self, count: int, loop: int | None) -> bool:
        """Move past those of `count` epochs that were done before. Returns False for all."""
        fast_forward, progress = self.fast_forward, self.progress
        if fast_forward is None:
            self.stop_if_asked()
            return True
        target, left_loops = fast_forward.snapshot, fast_forward.saved["trail"]["left_loops"]
        if loop is not None and loop in left_loops:
            fast_forward.repeat_from_here()
            progress.next_epoch = progress.left_loops[loop] = left_loops[loop]
            return False
        progress.next_epoch = max(progress.next_epoch, min(count, target.epoch + target.ends_epoch))
        if target.ends_epoch and count > target.epoch:
            self.arrive()
        else:
            fast_forward.repeat_from_here()
        return progress.next_epoch < count

    def is_new_epoch(self) -> bool:
        """Whether a pass outside `epochs`, which counts as one, is still to be run."""
        self.progress.is_own_loop |= not self.progress.loops
        is_new = self.skip_epochs(self.progress.next_epoch + 1, loop=None)
        if not is_new:
            self._skip_pass()
        return is_new

    def begin_epoch(self) -> None:
        position, progress = self.position, self.progress
        if self.fast_forward is not None:
            saved = self.fast_forward.saved["trail"]
            position.step = saved["epoch_step"]
            self.registry.restore_generators(saved["epoch_generators"])
        position.epoch = progress.next_epoch
        progress.next_epoch, progress.passes, progress.epoch_step = (
            position.epoch + 1,
            0,
            position.step,
        )
        progress.epoch_generators = self.registry.capture_generators()

    def begin_pass(self) -> bool:
        """Returns False for a training pass that was finished before."""
        self.progress.passes += 1
        if (
            self.fast_forward is None
            or self.progress.passes >= self.fast_forward.saved["trail"]["passes"]
        ):
            return True
        self._skip_pass()
        return False

    def end_pass(self) -> None:
        self.progress.pass_generators = self.registry.capture_generators()

    def arrive(self) -> None:
        fast_forward, self.fast_forward = self.fast_forward, None
        assert fast_forward is not None
        self.position.step = fast_forward.snapshot.step
        self.progress.pass_generators = fast_forward.saved["trail"]["pass_generators"]
        fast_forward.arrive()
        self.stop_if_asked()

    def _skip_pass(self) -> None:
        # So that the code just before the resumed pass draws what it drew.
        if self.fast_forward is not None:
            self.registry.restore_generators(self.fast_forward.saved["trail"]["pass_generators"])
