"""What has been asked of the next boundary."""

from dataclasses import dataclass


@dataclass(slots=True)
class Requests:
    due: bool = False
    """Something waits for the next boundary. This flag is all that an ordinary step reads."""
    checkpoint: bool = False
    on_all_ranks: bool = False
    """Every rank asks for that checkpoint at this boundary, so it needs no vote."""
    no_save: bool = False
    stop: str | None = None
    """The reason. It stays set once the loops have ended."""

    def attend(self) -> None:
        """Have the next boundary look around. Safe from any thread, and in a signal handler."""
        self.due = True
