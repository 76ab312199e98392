"""Putting together, from what all ranks saved, the snapshot that one rank restores."""

from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from torch import nn

from traincore._checkpointing.placement import with_shards_read
from traincore._checkpointing.resharding import Resharding
from traincore._checkpointing.saved_ranks import SavedRanks
from traincore._checkpointing.whole_state import whole_state
from traincore._ranks.agreement import on_every_rank
from traincore._ranks.base import SingleProcess
from traincore._ranks.transport import ranks_of_process
from traincore._state import entries, modules
from traincore._state.layout import Layout
from traincore._types.checkpoints import Snapshot
from traincore._types.errors import StateError
from traincore._utils.messages import warn
from traincore._values.means import merge_totals, totals_from_state, totals_to_state

PLACE = "the choice of a checkpoint"
_SHOWN = 6


def for_resume(first: Snapshot, path: Path, live: Layout, ranks: SingleProcess) -> Snapshot:
    """Every rank calls this. What cannot be resharded is refused on all, with nothing changed."""
    saved = SavedRanks(first)
    home = ranks.rank if ranks.rank < saved.count else 0
    is_as_saved = on_every_rank(ranks, PLACE, lambda: _is_as_saved(saved, home, live))
    if saved.count == ranks.size and all(ranks.exchange(PLACE, is_as_saved)):
        snapshot = on_every_rank(ranks, PLACE, lambda: with_shards_read(saved[home], live))
    else:
        snapshot = _resharded(saved, home, path, live, ranks)
    internal = {**snapshot.internal, "other_ranks": [], "ranks": saved.count}
    if saved.count != ranks.size:
        internal |= on_every_rank(ranks, PLACE, lambda: _position(snapshot, saved, ranks.rank))
    return replace(snapshot, internal=internal)


def for_loading(first: Snapshot, live: Layout) -> Snapshot:
    """The entries that `live` has, for this process alone."""
    saved, (rank, size) = SavedRanks(first), ranks_of_process()
    home = rank if saved.is_split and size == saved.count else 0
    is_own = size == saved.count and _is_as_saved(saved, home, live)
    if not _needs_names(saved, live) or (is_own and live.state.keys() <= saved[home].state.keys()):
        snapshot = saved[home]
    else:
        resharding = Resharding(saved.all(home) if saved.is_split else {0: first}, live)
        if resharding.conflicts:
            warn(f"{resharding.conflicts[0]}, so not all that was saved is restored.")
        if resharding.missing and any(name in resharding.snapshot.state for name in live.state):
            entries.refuse_misfits(_missing(resharding), "the checkpoint")
        snapshot = resharding.snapshot
    state = {name: value for name, value in snapshot.state.items() if name in live.state}
    internal = {"kept": snapshot.internal["kept"]}
    snapshot = replace(snapshot, state=state, internal=internal)
    return with_shards_read(snapshot, live)


def whole(first: Snapshot) -> Snapshot:
    """All entries with whole tensors. Where replicas differ, as in buffers, they are rank 0's."""
    saved = SavedRanks(first)
    state = whole_state(saved.all()) if saved.is_split else first.state
    return with_shards_read(replace(first, state=state, internal={}), Layout({}))


def _is_as_saved(saved: SavedRanks, rank: int, live: Layout) -> bool:
    """Whether this rank has the same part of each module as when it saved."""
    if (before := saved[rank].internal.get("layout")) is None:  # one process, or the first release
        return not (live.slices or live.partitioned)
    is_alike = all(
        before.get(name) == now for name, now in live.checksums().items() if name in before
    )
    partitioned = {name for name in saved[rank].internal["partitioned"] if name in live.state}
    return is_alike and partitioned == set(live.partitioned)


def _needs_names(saved: SavedRanks, live: Layout) -> bool:
    """Replicas need no matching by name, and the store reshards a `DTensor`."""
    return saved.is_split or bool(live.slices or live.partitioned)


def _resharded(
    saved: SavedRanks, home: int, path: Path, live: Layout, ranks: SingleProcess
) -> Snapshot:
    def read() -> tuple[Snapshot, list[str], set[str]]:
        snapshot, unused = saved[home], set[str]()
        if _needs_names(saved, live):
            resharding = Resharding(saved.all(home) if saved.is_split else {home: snapshot}, live)
            snapshot, unused = resharding.snapshot, resharding.unused
            if problems := resharding.conflicts + _missing(resharding):
                return snapshot, problems, unused
        snapshot = with_shards_read(snapshot, live)
        return snapshot, _misfits(snapshot, live), unused

    snapshot, problems, unused = on_every_rank(ranks, PLACE, read)
    # Only what rank 0 has no place for can be unused on all. One bit says so of each.
    candidates = ranks.broadcast(PLACE, lambda: sorted(unused))
    taken = sum(1 << index for index, each in enumerate(candidates) if each not in unused)
    reports = ranks.exchange(PLACE, (problems[: _SHOWN + 1], taken))
    taken = reduce(or_, (bits for _, bits in reports))
    unused = {each for index, each in enumerate(candidates) if not taken >> index & 1}
    problems = list(dict.fromkeys(each for found, _ in reports for each in found))
    if problems := problems or [f"{each} is only in the checkpoint" for each in sorted(unused)]:
        shown = [*problems[:_SHOWN], *(["and more"] if problems[_SHOWN:] else [])]
        raise StateError(
            f"{path} was saved by {saved.count} rank(s), and cannot be resharded for this state "
            f"on {ranks.size}:\n  " + "\n  ".join(shown) + f"\nBuild the state as it was saved, "
            f"on {saved.count} rank(s). Or take the weights with traincore.load, and start a run "
            "in another folder."
        )
    if saved.count == ranks.size:
        warn("this resume may not be exact: the state is split over the ranks in another way.")
    elif own := saved[0].internal.get("own_entries"):
        warn(
            f"each rank had its own values in {', '.join(own)}. A new rank starts from those of "
            "rank 0, and those of a rank that is gone are dropped."
        )
    return snapshot


def _missing(resharding: Resharding) -> list[str]:
    return [f"{each} is missing from the checkpoint" for each in resharding.missing]


def _misfits(snapshot: Snapshot, live: Layout) -> list[str]:
    """A restore finds these too, but by then another rank may have loaded its part."""
    pruned = snapshot.internal["kept"].get("pruned", ())
    return [
        f"{name}: {each}"
        for name, thing in live.state.items()
        if isinstance(thing, nn.Module) and name in snapshot.state and name not in pruned
        for each in modules.misfits(thing, snapshot.state[name], live.contents.get(name))
    ]


def _position(snapshot: Snapshot, saved: SavedRanks, rank: int) -> dict[str, Any]:
    """What changes in a rank's position with the number of ranks."""
    kept, loop = snapshot.internal["kept"], snapshot.internal["loop"]
    if rank >= saved.count:  # rank 0's generators would give it the same dropout masks
        blank: dict[str, Any] = {f"{kind}_generators": {} for kind in ("epoch", "pass", "gap")}
        kept, loop = kept | {"generators": {}}, loop | {"trail": loop["trail"] | blank}
    if not snapshot.ends_epoch:  # rank 0 takes all the means
        snapshots = () if rank else saved.all().values()
        recorders = [each.internal["loop"]["recorder"] for each in snapshots]
        means = {
            key: merge_totals(*(totals_from_state(each, key) for each in recorders))
            for key in ("training", "between_passes")
        }
        loop = loop | {"recorder": loop["recorder"] | totals_to_state(means)}
    return {"kept": kept, "loop": loop}
