"""Counting epochs and passes, and finding a checkpoint's position among them after a resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from traincore._loop.fast_forward import FastForward
from traincore._state.registry import StateRegistry
from traincore._types.position import Position

_GAPS_KEPT = 128  # each costs a checkpoint up to 10 KB


@dataclass
class LoopProgress:
    """Loop counters and generator states saved in a checkpoint, to find the resume position."""

    next_epoch: int = 0
    loops: int = 0
    """How many calls of `epochs` have begun."""
    left_loops: dict[int, int] = field(default_factory=dict)
    """The calls that were left with `break`, each with the epoch that came next."""
    is_own_loop: bool = False
    """Whether the script's first training pass was outside `epochs`."""
    has_user_steps: bool = False
    """Whether the script has used `train_step`."""
    step_loops: dict[int, dict[str, Any]] = field(default_factory=dict)
    """What `UserLoop` knows of each epoch that is a bare loop of `train_step`s."""
    passes: int = 0
    """How many training passes have begun in this epoch."""
    epoch_step: int = 0
    """The step at the start of this epoch."""
    epoch_generators: dict[str, Any] = field(default_factory=dict)
    """The generators at the start of this epoch."""
    pass_generators: dict[str, Any] = field(default_factory=dict)
    """The generators at the end of the latest training pass."""
    gap_generators: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The generators at the start of each gap between two loops in which the script drew from them.

    The key is `pass N` for the gap after a pass of this epoch, and `epoch N` outside epochs. A
    resume skips the loops but runs the code in the gaps, which must draw the same numbers.
    """


@dataclass
class PassCounter:
    """Decides which epochs and passes run, and which a resume skips."""

    position: Position
    registry: StateRegistry
    fast_forward: FastForward | None
    """Set from a resume until the checkpoint's position is reached."""
    stop_if_asked: Callable[[], None]
    progress: LoopProgress = field(default_factory=LoopProgress)
    _gap: tuple[str, dict[str, Any]] | None = None

    def skip_epochs(self, count: int, loop: int | None) -> bool:
        """Skip those of `count` epochs that are finished. Returns whether any is left."""
        fast_forward, progress = self.fast_forward, self.progress
        if fast_forward is None:
            self.stop_if_asked()
            return True
        target, left_loops = fast_forward.snapshot, fast_forward.saved["trail"]["left_loops"]
        if loop is not None and loop in left_loops:
            fast_forward.begin_repeating()
            progress.next_epoch = progress.left_loops[loop] = left_loops[loop]
            return False
        finished = min(count, target.epoch + target.ends_epoch)
        progress.next_epoch = max(progress.next_epoch, finished)
        if target.ends_epoch and count > target.epoch:
            self.finish_fast_forward()
        else:
            fast_forward.begin_repeating()
        return progress.next_epoch < count

    @property
    def finished_epochs(self) -> int:
        if self.fast_forward is None:
            return self.progress.next_epoch - self.position.in_epoch
        return self.fast_forward.snapshot.epoch + self.fast_forward.snapshot.ends_epoch

    def is_new_epoch(self) -> bool:
        """Whether a pass outside `epochs`, which counts as an epoch, is still to be run."""
        self.progress.is_own_loop |= not self.progress.loops
        is_new = self.skip_epochs(self.progress.next_epoch + 1, loop=None)
        if not is_new:
            self._restore_latest_pass_generators()
        return is_new

    def begin_epoch(self) -> None:
        position, progress = self.position, self.progress
        if self.fast_forward is not None:
            saved = self.fast_forward.saved["trail"]
            if not saved.get("has_user_steps"):  # such a loop tells by `run.step` what is left
                position.step = saved["epoch_step"]
            self.registry.restore_generators(saved["epoch_generators"])
        position.epoch = progress.next_epoch
        progress.next_epoch, progress.passes = position.epoch + 1, 0
        progress.epoch_step = position.step
        self._end_gap()
        gaps = progress.gap_generators
        progress.gap_generators = {key: gaps[key] for key in gaps if key.startswith("epoch")}
        progress.epoch_generators = self.registry.capture_generators()

    def begin_pass(self) -> bool:
        """Returns False for a training pass that a resume finds finished."""
        self.progress.passes += 1
        fast_forward = self.fast_forward
        if fast_forward is None or self.progress.passes >= fast_forward.saved["trail"]["passes"]:
            self._end_gap()
            return True
        self._restore_latest_pass_generators()
        self._begin_gap(f"pass {self.progress.passes}")
        return False

    def end_pass(self) -> None:
        """The script's code after a training pass is about to run."""
        self.progress.pass_generators = self._begin_gap(f"pass {self.progress.passes}")

    def end_loop(self) -> None:
        """The script's code after `epochs`, or after a pass outside it, is about to run."""
        self._begin_gap(f"epoch {self.progress.next_epoch - 1}")

    def finish_fast_forward(self) -> None:
        fast_forward, self.fast_forward = self.fast_forward, None
        assert fast_forward is not None
        saved = fast_forward.saved["trail"]
        self.position.step = fast_forward.snapshot.step
        self.progress.pass_generators = saved["pass_generators"]
        self.progress.gap_generators = dict(saved.get("gap_generators", {}))
        self.progress.has_user_steps |= saved.get("has_user_steps", False)
        self.progress.step_loops = {**saved.get("step_loops", {}), **self.progress.step_loops}
        fast_forward.finish()
        self.stop_if_asked()

    def _begin_gap(self, key: str) -> dict[str, Any]:
        """Return the generators' states. In a fast-forward, first restore those of this gap."""
        if self.fast_forward is not None:
            saved = self.fast_forward.saved["trail"].get("gap_generators", {})
            self.registry.restore_generators(saved.get(key, {}))
        states = self.registry.capture_generators()
        self._gap = None if self.fast_forward else (key, states)
        return states

    def _end_gap(self) -> None:
        if self._gap is None:
            return
        (key, before), self._gap = self._gap, None
        now, gaps = self.registry.capture_generators(), self.progress.gap_generators
        if drawn_from := {name: state for name, state in before.items() if now.get(name) != state}:
            gaps[key] = drawn_from
        if len(gaps) > _GAPS_KEPT:  # keep the earliest and the latest
            del gaps[list(gaps)[_GAPS_KEPT // 2]]

    def _restore_latest_pass_generators(self) -> None:
        # Checkpoints of the first release have only these, which serve the last gap.
        if self.fast_forward is not None:
            self.registry.restore_generators(self.fast_forward.saved["trail"]["pass_generators"])
