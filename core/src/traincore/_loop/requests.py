"""What the script and the plugins have asked of the next boundary."""

from dataclasses import dataclass

OUTSIDE_STOP = "traincore stop"
"""The reason for a stop that another process asked for. It ends only this attempt."""


@dataclass(slots=True)
class Requests:
    """The requests that are waiting. The next boundary acts on them and clears them."""

    due: bool = False
    """The next boundary has work to do. An ordinary step reads only this flag."""
    checkpoint: bool = False
    on_all_ranks: bool = False
    """Every rank asks for that checkpoint at this boundary, so it needs no vote."""
    no_save: bool = False
    saves_paused: bool = False
    """Batches were skipped, and no boundary may save until the next step has ended."""
    stop: str | None = None
    """The reason for a stop. It stays set once the loops have ended."""

    def mark_due(self) -> None:
        """Have the next boundary check for work. Safe from any thread, and in a signal handler."""
        self.due = True

    def save_on_all_ranks(self) -> None:
        self.checkpoint = self.on_all_ranks = self.due = True
