"""The way back to a checkpoint's position, over code that runs for a second time."""

from collections.abc import Callable
from dataclasses import replace

from traincore._checkpoints import Snapshot
from traincore._history.draft import Draft
from traincore._loop.recorder import Recorder
from traincore._loop.requests import Requests
from traincore._state.keeper import Keeper


class Approach:
    """Holds back what repeated code logs, and undoes what it changes."""

    def __init__(
        self, snapshot: Snapshot, keeper: Keeper, recorder: Recorder, requests: Requests
    ) -> None:
        self.snapshot = snapshot
        self.saved = snapshot.internal["loop"]
        self._keeper = keeper
        self._recorder = recorder
        self._requests = requests
        self._undo: list[Callable[[], None]] = []
        self._held: list[Draft] = []
        self._write, recorder.write = recorder.write, self._held.append
        recorder.load_latest(snapshot.metrics)

    def repeat_from_here(self) -> None:
        """A training loop starts short of the position, so the user's own changes are made."""
        self._held.clear()
        if not self._undo:
            self._undo.append(self._keeper.remember())

    def cover(self, name: str) -> None:
        """Have `undo` reach an entry that was added to the state on the way."""
        if self._undo:
            self._undo.append(self._keeper.remember([name]))

    def repeat_evaluation(self) -> Callable[[], None]:
        """Return the function to call when the evaluation ends."""
        undo_state = None if self._undo else self._keeper.remember()
        requests = replace(self._requests)

        def undo() -> None:
            self._requests.stop, self._requests.no_save = requests.stop, requests.no_save
            if undo_state is not None:
                undo_state()

        return undo

    def undo(self) -> None:
        for undo in self._undo:
            undo()
        self._keeper.arrive(self.snapshot.internal["kept"])

    def arrive(self) -> None:
        self.undo()
        self._recorder.write = self._write
        self._recorder.load_latest(self.snapshot.metrics)
        self._requests.checkpoint = self._requests.no_save = False

    def give_up(self) -> None:
        """The script ended short of the position, so what it logged last was new after all."""
        for draft in self._held:
            self._write(draft)
