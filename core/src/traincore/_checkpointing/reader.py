"""Listing and loading checkpoints through the store, so that every rank gets the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from traincore._checkpointing.assembly import PLACE
from traincore._checkpointing.snapshots import INTERNAL_VERSION
from traincore._plugins.hookspecs import StoreHooks
from traincore._ranks.agreement import on_every_rank
from traincore._ranks.base import SingleProcess
from traincore._state.layout import Layout
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import CheckpointError, ConfigError, DamagedCheckpointError
from traincore._utils.messages import warn

_ALL_DAMAGED = (
    "Every checkpoint of this run is damaged:",
    "Restore one from a copy, or move them all away to start from step 1.",
)


class WholeCheckpoint(NamedTuple):
    """A checkpoint that was verified and loaded."""

    checkpoint: Checkpoint
    snapshot: Snapshot
    damaged: Sequence[Checkpoint]
    """The newer ones that were tried first."""


@dataclass(frozen=True)
class CheckpointReader:
    """Reads a run's checkpoints, also while that run saves and rotates them. It changes nothing."""

    store: StoreHooks
    live: Layout
    assemble: Callable[[Snapshot, Path], Snapshot]
    """Reads what is needed of the ranks' own state and shards, which may turn out damaged."""
    ranks: SingleProcess = field(default_factory=SingleProcess)

    def list(self, folder: Path) -> Sequence[Checkpoint]:
        """The run's checkpoints, oldest first."""
        return self.ranks.broadcast(PLACE, lambda: self.store.list_checkpoints(folder=folder) or ())

    def load(self, path: Path) -> Snapshot:
        """Raises `DamagedCheckpointError` on every rank if any rank finds damage."""
        if self.ranks.size > 1:
            self._check_is_visible(path)
        load = partial(self.store.load_checkpoint, path=path, meshes=self.live.meshes)
        snapshot = on_every_rank(self.ranks, PLACE, load)
        if not isinstance(snapshot, Snapshot):
            raise CheckpointError(f"The store's load_checkpoint must return a Snapshot for {path}.")
        if (version := snapshot.internal.get("version")) != INTERNAL_VERSION:
            raise CheckpointError(
                f"{path} holds a position in format version {version}, and this traincore reads "
                f"version {INTERNAL_VERSION}. Upgrade traincore."
            )
        return self.assemble(snapshot, path)

    def load_newest(
        self,
        folder: Path,
        order: Callable[[Sequence[Checkpoint]], Sequence[Checkpoint]] = tuple,
        if_damaged: tuple[str, str] = _ALL_DAMAGED,
    ) -> WholeCheckpoint | None:
        """Load the newest whole checkpoint, or return None if the run has none.

        `order` sorts the listing, which is then tried from its end. `if_damaged` has the first and
        last lines of the error for when none of those is whole.
        """
        damage: dict[Path, str] = {}
        listed = self.list(folder)
        while listed:
            untried = [each for each in order(listed) if each.path not in damage]
            if not untried:
                fact, fix = if_damaged
                raise DamagedCheckpointError("\n  ".join([fact, *damage.values()]) + f"\n{fix}")
            path = untried[-1].path
            try:
                snapshot = self.load(path)
            except (CheckpointError, OSError) as error:
                if self.ranks.size > 1 and not isinstance(error, DamagedCheckpointError):
                    raise  # the other ranks do not know of it
                # A live run may have rotated it away, and then a newer one is listed.
                listed = self.list(folder)
                if any(each.path == path for each in listed):
                    if not isinstance(error, DamagedCheckpointError):
                        raise
                    damage[path] = str(error)
                continue
            for problem in damage.values():
                warn(f"{problem} Using {path.name} instead.")
            return WholeCheckpoint(untried[-1], snapshot, [c for c in listed if c.path in damage])
        return None

    def load_step(self, folder: Path, step: int) -> WholeCheckpoint:
        """Load the run's last whole checkpoint of this step."""

        def at_step(listed: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
            if not (found := [each for each in listed if each.step == step]):
                steps = ", ".join(map(str, sorted({each.step for each in listed})))
                raise ConfigError(
                    f"No checkpoint of {folder} is at step {step!r}. The steps are {steps}."
                )
            return found

        if_damaged = f"The checkpoint of step {step} is damaged:", "Choose another step."
        if (found := self.load_newest(folder, at_step, if_damaged)) is None:
            raise ConfigError(f"The run in {folder} has no checkpoint.")
        return found

    def _check_is_visible(self, path: Path) -> None:
        exists = self.ranks.exchange(PLACE, path.exists())
        if self.ranks.rank and exists[0] and not exists[self.ranks.rank]:
            raise ConfigError(
                f"Rank {self.ranks.rank} cannot see {path}. To resume, every rank needs the run's "
                "folder: put it on a shared filesystem."
            )
