"""Fast-forwarding the script to a checkpoint's position, over code that runs a second time."""

from collections.abc import Callable
from dataclasses import replace

from traincore._checkpointing.resume_point import ResumePoint
from traincore._loop.requests import Requests
from traincore._metrics.recorder import Recorder
from traincore._state.registry import StateRegistry
from traincore._types.names import split_name
from traincore._unsaved import gradients
from traincore._utils.messages import warn
from traincore._values.draft import Draft


class FastForward:
    """Holds back what repeated code logs, and rolls back what it changes in the state."""

    def __init__(
        self, target: ResumePoint, registry: StateRegistry, recorder: Recorder, requests: Requests
    ) -> None:
        self.snapshot = snapshot = target.snapshot
        self.saved = snapshot.internal["loop"]
        """What `Loop` put in the checkpoint."""
        self.has_seen_training = False
        """Whether the script has started a training loop."""
        self.held: list[Draft] = []
        """What was logged since the latest training loop started."""
        self.after_roll_back: list[Callable[[], None]] = []
        self.stop = target.stop
        self.has_restored_generators = False
        self._registry = registry
        self._recorder = recorder
        self._requests = requests
        self._rollbacks: list[Callable[[], None]] = []
        self._write, recorder.write = recorder.write, self.held.append
        self._checksums_at_entry: dict[str, int] | None = None
        recorder.load_latest(snapshot.metrics)
        with_numbers = (split_name(full_name)[1] for full_name in snapshot.metrics)
        recorder.names.inherit(self.saved.get("names", with_numbers))  # 0.1.0 saved no names
        if snapshot.epoch and self.saved["trail"]["is_own_loop"]:
            # The script loops over epochs itself, so it repeats code before its first pass.
            self._rollbacks.append(registry.copy_for_rollback())
            self._checksums_at_entry = registry.checksums()

    def begin_repeating(self) -> None:
        """A training loop starts before the position. Later changes to the state are repeats."""
        self.held.clear()
        self.has_seen_training = True
        if self._checksums_at_entry is not None:
            self._warn_of_changes(self._checksums_at_entry)
            self._checksums_at_entry = None
        if not self._rollbacks:
            self._rollbacks.append(self._registry.copy_for_rollback())

    def include_entry(self, name: str) -> None:
        """Also roll back an entry added with `add_state` during the fast-forward."""
        if self._rollbacks:
            self._rollbacks.append(self._registry.copy_for_rollback([name]))
        if self._checksums_at_entry and name in self._checksums_at_entry:  # it has new settings
            self._checksums_at_entry[name] = self._registry.checksums()[name]

    def restore_generators_now(self) -> None:
        """For a script whose next draws belong to the step after the checkpoint."""
        self.has_restored_generators = True
        self._registry.restore_generators(self.snapshot.internal["kept"]["generators"])

    def repeat_evaluation(self) -> Callable[[], None]:
        """Return a function that undoes an evaluation's effects, to call when it ends."""
        roll_back = None if self._rollbacks else self._registry.copy_for_rollback()
        requests = replace(self._requests)

        def undo() -> None:
            self._requests.stop, self._requests.no_save = requests.stop, requests.no_save
            if roll_back is not None:
                roll_back()
            if self.has_restored_generators:
                self.restore_generators_now()

        return undo

    def roll_back(self) -> None:
        """Put the state, the generators and the gradients back to the checkpoint's."""
        for roll_back in self._rollbacks:
            roll_back()
        self._registry.finish_restore(self.snapshot.internal["kept"])
        if "gradients" in self.snapshot.internal:  # last, because loading a module clears them
            gradients.restore(self._registry.state, self.snapshot.internal["gradients"])
        for call in self.after_roll_back:
            call()

    def finish(self) -> None:
        """The position is reached: roll back, and log normally from here on."""
        self.roll_back()
        self._recorder.write = self._write
        self._recorder.load_latest(self.snapshot.metrics)
        self._requests.checkpoint = self._requests.no_save = False
        if self._requests.stop is None:
            self._requests.stop = self.stop

    def abandon(self) -> None:
        """The script ran its training loops, but they ended before the position."""
        for roll_back in self._rollbacks:
            roll_back()
        warn(
            f"the script ended before it came back to its checkpoint, at step {self.snapshot.step} "
            f"of epoch {self.snapshot.epoch}, so nothing was trained or logged. Ask for more "
            "epochs, or use run.epochs, or skip code that ends the loop while run.repeating."
        )

    def _warn_of_changes(self, at_entry: dict[str, int]) -> None:
        now = self._registry.checksums()
        if changed := [name for name in at_entry if at_entry[name] != now[name]]:
            warn(
                f"what the script has changed in {', '.join(changed)} is taken for repeated code, "
                "and will be undone. To change state for good on a resume, use run.epochs and "
                "change it before that loop."
            )
