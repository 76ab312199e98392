"""What the command tells the plugin to do in one start of the script."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

PLUGIN = "check-resume"
STORE = "checkpoint"


@dataclass(frozen=True, kw_only=True)
class Kill:
    """One checkpoint, and a later kill. Both are given as the keys of points in the trace."""

    run: str
    save_at: str
    kill_at: str
    place: str
    """The place in words, such as `in mid-epoch`."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much of the script is run."""

    steps: int
    epoch_batches: int | None
    evaluation_batches: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The instructions for one start."""

    command_pid: int
    folders: str
    """The folder that holds each run's scratch folder."""
    trace: str
    output: str
    """The file that gets the script's output."""
    limits: Limits
    kept_plugins: list[str]
    first_steps: dict[str, int] = field(default_factory=dict)
    """The step at which each run began in the first start, in the order of their making."""
    kill: Kill | None = None

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        fields["limits"] = Limits(**fields["limits"])
        fields["kill"] = fields["kill"] and Kill(**fields["kill"])
        return cls(**fields)
