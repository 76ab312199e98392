"""The way back to a checkpoint's position, over code that runs for a second time."""

from collections.abc import Callable
from dataclasses import replace

from traincore._loop.requests import Requests
from traincore._metrics.recorder import Recorder
from traincore._state.registry import StateRegistry
from traincore._types.checkpoints import Snapshot
from traincore._utils.messages import warn
from traincore._values.draft import Draft


class FastForward:
    """Holds back what repeated code logs, and undoes what it changes."""

    def __init__(
        self, snapshot: Snapshot, registry: StateRegistry, recorder: Recorder, requests: Requests
    ) -> None:
        self.snapshot = snapshot
        self.saved = snapshot.internal["loop"]
        self._registry = registry
        self._recorder = recorder
        self._requests = requests
        self._undo: list[Callable[[], None]] = []
        self._held: list[Draft] = []
        self._write, recorder.write = recorder.write, self._held.append
        self._has_met_a_loop = False
        self._at_entry: dict[str, int] | None = None
        recorder.load_latest(snapshot.metrics)
        if snapshot.epoch and self.saved["trail"]["is_own_loop"]:
            # The top of the script's first epoch comes before any loop that the run can see.
            self._undo.append(registry.copy_for_rollback())
            self._at_entry = registry.checksums()

    def repeat_from_here(self) -> None:
        """A training loop starts short of the position, so the user's own changes are made."""
        self._held.clear()
        self._has_met_a_loop = True
        if self._at_entry is not None:
            self._warn_of_changes(self._at_entry)
            self._at_entry = None
        if not self._undo:
            self._undo.append(self._registry.copy_for_rollback())

    def cover(self, name: str) -> None:
        """Have `undo` reach an entry that was added to the state on the way."""
        if self._undo:
            self._undo.append(self._registry.copy_for_rollback([name]))

    def repeat_evaluation(self) -> Callable[[], None]:
        """Return the function to call when the evaluation ends."""
        undo_state = None if self._undo else self._registry.copy_for_rollback()
        requests = replace(self._requests)

        def undo() -> None:
            self._requests.stop, self._requests.no_save = requests.stop, requests.no_save
            if undo_state is not None:
                undo_state()

        return undo

    def undo(self) -> None:
        for undo in self._undo:
            undo()
        self._registry.finish_restore(self.snapshot.internal["kept"])

    def arrive(self) -> None:
        self.undo()
        self._recorder.write = self._write
        self._recorder.load_latest(self.snapshot.metrics)
        self._requests.checkpoint = self._requests.no_save = False

    def give_up(self) -> None:
        """The script ended short of the position."""
        if not self._has_met_a_loop:  # it only evaluates, so what it logged was new after all
            for draft in self._held:
                self._write(draft)
            return
        for undo in self._undo:
            undo()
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
