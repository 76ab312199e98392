"""What the core and a checkpoint store hand each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A committed checkpoint, as its store describes it."""

    path: Path
    """Where it is. `traincore.load` and `resume=` take this."""
    step: int
    """The step after which it was saved."""
    epoch: int = 0
    """The epoch in which, or at whose end, it was saved."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The latest value of each metric when it was saved, by full name."""
    kept_for: tuple[str, ...] = ()
    """Why the store keeps it, such as `last` and `best`."""
    rank: int | None = None
    """Its place among the kept ones by the monitored metric, from 1; None without a score."""
    cost: float | None = field(default=None, compare=False)
    """The seconds that saving it took from training, if its store measured that in this attempt."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedShards:
    """A saved `DTensor` that a store has not read yet, so that each rank reads only its part."""

    key: str
    """Equal for the same tensor in the states of different ranks."""
    shape: tuple[int, ...]
    """That of the whole tensor."""
    read_whole: Callable[[], Any]
    """Verifies the shards, and returns the whole tensor on the CPU."""
    read_like: Callable[[Any], Any]
    """Verifies the shards that this rank needs, and returns a `DTensor` on the mesh and with the
    placements of the given one, whose shard may be on the CPU. For None it chooses among `meshes`,
    as `load_checkpoint` does."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A run at one boundary: what a store saves, and gives back equal when it loads.

    `state` and `internal` hold plain containers, numbers, text, bytes, arrays and tensors. While
    saving, those are the live ones: copy or write them before `save_checkpoint` returns.
    """

    run_id: str
    """The run's id."""
    step: int
    """The last step that is finished."""
    epoch: int
    """The epoch that is open, or that has just ended."""
    ends_epoch: bool
    """Whether the boundary is the end of an epoch, and not of a step."""
    metrics: Mapping[str, float]
    """The latest value of each metric, by full name."""
    hparams: Mapping[str, Any]
    """The run's hparams, with secrets hidden."""
    state: Mapping[str, Any]
    """The contents of each entry of the user's `state`."""
    internal: Mapping[str, Any]
    """The position, the generators and the plugins' state. Opaque to the store."""
    wait_for_history: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    """Blocks until the journal is on disk up to here. Call it, on any thread, before committing."""
    wait_for_shards: Callable[[], Sequence[Any]] = field(default=tuple, compare=False, repr=False)
    """Blocks until the other ranks' `save_shards` are done, and returns what they reported."""
    release: Callable[[Any], None] | None = field(default=None, compare=False, repr=False)
    """Set on loading by a store that maps its files. It is called with each large tensor or view
    that has been read, so that the store can unmap its pages. The tensor must stay usable."""
    complete: Callable[[str, Any, Callable[[], Any]], Any] | None = field(
        default=None, compare=False, repr=False
    )
    """Set on loading by a store that skipped tensors, and has put meta tensors in their places.
    `complete(name, saved, capture)` returns an entry's saved contents with the tensors of
    `capture()` there, or raises `StateError` if those are not the ones that it skipped."""
    own_state: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """Set for `save_shards` if the store has `saves_own_state`: `state`, with None for what rank 0
    saves. Save it, and `internal`, beside the shards."""
    load_own: Callable[[int], tuple[Any, Any]] | None = field(
        default=None, compare=False, repr=False
    )
    """Set on loading by a store that has `saves_own_state`, if any rank saved shards or its own
    state. It verifies and returns a rank's `own_state` and `internal`. These, and this snapshot,
    may then have a `SavedShards` in place of each `DTensor`."""
