"""A checkpoint's state as each rank saved it."""

from dataclasses import replace
from typing import Any

from traincore._compat.fsdp1 import Slice
from traincore._ranks.parts import with_gathered, with_shared
from traincore._state.comparison import Path
from traincore._types.checkpoints import Snapshot


def saved_ranks(snapshot: Snapshot) -> int:
    """How many ranks saved it."""
    return int(snapshot.internal.get("ranks", 1 + len(snapshot.internal["other_ranks"])))


class SavedRanks:
    """Reads a rank's own state when it is first asked for. Sharded tensors stay unread."""

    def __init__(self, first: Snapshot) -> None:
        """`first` is what the store loaded."""
        self.count = saved_ranks(first)
        self.is_split = bool(first.internal.get("is_split"))
        """Whether the ranks were more than replicas with their own buffers and totals."""
        self._read = {0: first}

    def __getitem__(self, rank: int) -> Snapshot:
        if rank not in self._read:
            self._read[rank] = self._complete(rank)
        return self._read[rank]

    def all(self, first: int = 0) -> dict[int, Snapshot]:
        """Every rank's, beginning with `first`."""
        return {rank: self[rank] for rank in (first, *range(self.count))}

    def _complete(self, rank: int) -> Snapshot:
        first = self._read[0]
        if gathered := first.internal["other_ranks"]:
            own = dict(gathered[rank - 1])
            state = with_gathered(first.state, own.pop("parts", {}))
        else:
            assert first.load_own is not None
            own_state, internal = first.load_own(rank)
            own = dict(internal)
            state = with_shared(own_state, own.pop("shared"), first.state)
        if "gradients" in own:
            shared = own.get("shared_gradients", ())
            own["gradients"] = own["gradients"] | {
                k: first.internal["gradients"][k] for k in shared
            }
        internal = {**first.internal, **own, "other_ranks": [], "ranks": self.count}
        metrics = own.get("metrics", first.metrics)  # a step's values are each rank's own
        return replace(first, state=state, internal=internal, metrics=metrics)


def slice_of(snapshot: Snapshot, name: str) -> Slice | None:
    """The range of this parameter that the rank held, if it was under FSDP1."""
    held: Any = snapshot.internal.get("slices", {}).get(name)
    return held and Slice(*held)


def own_parameters(snapshots: dict[int, Snapshot]) -> set[Path]:
    """Where any rank had another parameter than rank 0."""
    return {path for each in snapshots.values() for path in each.internal.get("parameters", ())}
