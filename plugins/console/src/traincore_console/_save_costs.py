"""What this attempt's checkpoints cost training, for the closing summary."""

from dataclasses import dataclass

from traincore import Checkpoint


@dataclass
class SaveCosts:
    """The sum over the checkpoints whose store measured a cost."""

    count: int = 0
    seconds: float = 0

    def add(self, checkpoint: Checkpoint) -> None:
        if checkpoint.cost is not None:
            self.count += 1
            self.seconds += checkpoint.cost

    def lines(self, elapsed: float) -> list[str]:
        if not self.count:
            return []
        took = f"{self.seconds:,.1f} s" if self.seconds >= 1 else f"{1e3 * self.seconds:.0f} ms"
        share = min(self.seconds / elapsed, 1)
        return [f"{self.count:,} save{'s' * (self.count > 1)} cost training {took} ({share:.2%})"]
