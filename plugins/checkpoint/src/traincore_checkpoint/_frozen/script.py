"""The state as the script made it, before any restore or training."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from traincore_checkpoint._compat import local_tensor
from traincore_checkpoint._encoding import Encoder
from traincore_checkpoint._frozen.digests import Digester, HostTensor
from traincore_checkpoint._frozen.selection import FrozenSelection
from traincore_checkpoint._frozen.trees import skippable_names


class ScriptState:
    """Knows the script's entries until the run starts, and from then on only their digests."""

    def __init__(self, *, skips: bool) -> None:
        self.digests: dict[str, Mapping[str, str]] = {}
        """For each entry, the digests of the tensors that may be skipped, by their stored names."""
        self.skipped_before: Mapping[str, Mapping[str, str]] = {}
        """The same for the tensors that the loaded checkpoint skipped."""
        self._skips = skips
        self._entries: dict[str, tuple[object, Callable[[], Any]]] = {}
        self._has_started = False

    def note_entry(self, name: str, entry: object, capture: Callable[[], Any], step: int) -> None:
        if not self._has_started:
            self._entries[name] = entry, capture
        if not self._skips:
            return
        if step:
            # It may be made from trained weights, as a teacher is, and then the next start would
            # make another. What an earlier start has skipped is known to come out the same.
            self.digests[name] = self.skipped_before.get(name, {})
        elif not (selection := FrozenSelection({name: entry})).is_empty:
            file = Encoder(allow_lazy=True).encode_entry(name, capture())
            tensors = {key: file.tensors[key] for key in skippable_names(file.tree)}
            keys = [key for key, each in tensors.items() if selection.could_be_frozen(name, each)]
            digests = Digester().digests([tensors[key] for key in keys])
            self.digests[name] = dict(zip(keys, digests, strict=True))

    def note_start(self) -> None:
        self._has_started, self._entries = True, {}

    def copies_of(self, digests: Container[str]) -> dict[str, torch.Tensor]:
        """Copies, on the CPU, of the script's tensors that have these digests."""
        found = {}
        for name, (entry, capture) in self._entries.items():
            if not FrozenSelection({name: entry}).is_empty:
                encoder = Encoder(allow_lazy=True)
                whole = encoder.encode_entry(name, capture()).tensors.values()
                for tensor in (*whole, *map(local_tensor, encoder.sharded.values())):
                    if (
                        tensor.numel()
                        and (d := (host := HostTensor.of(tensor)).digest()) in digests
                    ):
                        found[d] = host.copy().as_tensor()
        return found
