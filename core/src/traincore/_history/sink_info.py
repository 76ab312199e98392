"""What a sink is told when it opens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from traincore._history.reader import iter_history
from traincore._types.checkpoints import Checkpoint
from traincore._types.records import Record


@dataclass(frozen=True, kw_only=True)
class SinkInfo:
    """The facts of one attempt at a run, for one sink."""

    run_id: str
    """Lower-case letters and digits, the same in every attempt."""
    run_folder: Path
    """The run's folder, as an absolute path."""
    folder: Path
    """A folder of this sink's own, which lasts from one attempt to the next."""
    hparams: Mapping[str, Any] = field(default_factory=dict)
    """Nested JSON values, with secrets hidden."""
    attempt: int = 1
    """Counts the starts of this run, from 1."""
    resumed_from: Checkpoint | None = None
    """The checkpoint that this attempt goes on from, if any."""
    max_steps: int | None = None
    """The run's `max_steps`."""
    cut: int = 0
    """The number of the last record kept from earlier attempts. Later ones were superseded."""
    delivered: int = 0
    """The number of the last kept record that this sink is known to have taken.

    After a kill the sink may hold more: superseded records, and a last batch that it took but
    that was not yet noted.
    """
    replaying: bool = False
    """This is `traincore replay`: nothing is starting, and the clock says nothing of the run."""
    time_left: Callable[[], float | None] = field(default=lambda: None, repr=False)
    """Returns the seconds until the sink is abandoned, or None until the run begins to close."""

    @property
    def name(self) -> str:
        """The run's name, which is its folder's."""
        return self.run_folder.name

    @property
    def resumed(self) -> bool:
        """Whether this attempt goes on from a checkpoint."""
        return self.resumed_from is not None

    def history(
        self, after: int = 0, until: int | None = None, *, skip_train: bool = False
    ) -> Iterator[Record]:
        """Read records from the journal: by default, those kept from earlier attempts."""
        until = self.cut if until is None else until
        return iter_history(self.run_folder, after=after, until=until, skip_train=skip_train)
