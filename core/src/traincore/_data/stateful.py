"""Resuming a pass over a loader that has a `state_dict`."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader

from traincore._compat import streaming
from traincore._data.checksums import checksum_of_batch
from traincore._data.contents import STATE_DICT
from traincore._data.replaying import ReplayingPass
from traincore._data.workers import watching_workers, workers_may_have_changed
from traincore._state.trees import copy_tree

LONGEST_REPLAY = 10_000
"""The most batches that are replayed for a loader whose own `state_dict` is not exact."""


class StatefulPass(ReplayingPass):
    """Resumes a loader from its own `state_dict`, or replays it where that is not exact."""

    method = "Trusted"

    _loaded_at = 0
    """The batch at which a resume loaded the `state_dict`, if one did."""
    _stream_draws = False
    _after_opening: Mapping[str, Any] | None = None

    def start(self) -> None:
        super().start()
        if self._contents.streams:
            self._after_opening = self._capture()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state |= {"left_out": self._left_out_of_state_dict(), "stream_draws": self._stream_draws}
        if self._contents.is_proxy:  # the loader inside it is one batch further
            state["position"] = self._loader.state_dict()
        return state

    def _open(self) -> Iterator[Any]:
        is_dataloader = isinstance(self._loader, DataLoader) and not self._contents.is_proxy
        with watching_workers(self._loader) if is_dataloader else nullcontext():
            return super()._open()

    def _reopen(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
        self.replays = not self._keeps_own_position(saved)
        self._stream_draws = saved.get("stream_draws", False)
        if self.replays:
            return super()._reopen(saved, now)
        if saved.get("left_out"):
            self._warn_inexact(
                f"the loader's state_dict leaves out {saved['left_out']}, and its pass has gone "
                f"beyond the {LONGEST_REPLAY:,} batches that would be replayed instead"
            )
        elif getattr(self._loader, "num_workers", 0) and not self._were_workers_watched(saved):
            self._warn_inexact(
                "the loader keeps its own position, but perhaps not its workers' generators"
            )
        self._loaded_at, position = saved["fetched"], self._states[STATE_DICT].saved
        if saved.get("has_ended"):
            self._contents.states[STATE_DICT].restore(position)
            return iter(())
        self._loader.load_state_dict(copy_tree(saved.get("position", position)))
        return self._open()

    def _end(self) -> None:
        if self._loaded_at and not self._has_ended:
            for stream in self._contents.streams:
                streaming.forget_position(stream)
        super()._end()

    def _on_first_batch(self, batch: Any) -> None:
        self._stream_draws = self._after_opening not in (None, self._capture())
        if self._left_out_of_state_dict():
            super()._on_first_batch(batch)
        else:
            self._first_checksum = checksum_of_batch(batch)  # its workers may yet draw

    def _can_restart(self) -> bool:
        return False

    def _keeps_own_position(self, saved: Mapping[str, Any]) -> bool:
        # With another batch size, a position that is counted in batches would skip samples.
        is_inexact = saved.get("left_out") or self.has_other_batch_size
        return not is_inexact or saved["fetched"] > LONGEST_REPLAY

    def _were_workers_watched(self, saved: Mapping[str, Any]) -> bool:
        return "left_out" in saved and isinstance(self._loader, DataLoader)

    def _left_out_of_state_dict(self) -> str | None:
        """What a resume from the loader's `state_dict` would lose, if anything."""
        loader, streams = self._loader, self._contents.streams
        if any(map(streaming.has_shuffle_buffer, streams)):
            return "the samples in its shuffle buffer"
        if self._contents.is_proxy:
            return "the batch that it has read ahead"
        if self._stream_draws:  # it goes back a little way from its position, and draws again
            return "the random numbers that its latest samples drew"
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return None
        if workers_may_have_changed(loader):
            return "its workers' generators"
        # A worker's copy of a stream keeps a loaded position for its later passes, and does not
        # report that position until it has given a batch.
        is_just_loaded = self._loaded_at and self.fetched < self._loaded_at + loader.num_workers
        if streams and (loader.persistent_workers or is_just_loaded):
            return "its workers' positions"
        return None
