"""Recording which tensors of a checkpoint lie in one storage, so that they do again once loaded."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

Member = tuple[torch.Tensor, dict[str, Any]]
"""A tensor, and the attributes of its node in a tree."""


class SharedMemory:
    """Collects the tensors of all files, and then looks for shared storages in one pass."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._attributes: list[dict[str, Any]] = []

    def add(
        self,
        tensors: Iterable[torch.Tensor],
        addresses: Iterable[int],
        attributes: Iterable[dict[str, Any]],
    ) -> None:
        self._tensors += tensors
        self._addresses += addresses
        self._attributes += attributes

    def record(self) -> None:
        """Add to each node's attributes where its tensor lies in the storage."""
        groups = (group for each in self._sharing() for group in _by_device(each))
        for group, members in enumerate(groups):
            first = members[0][0]
            if all(is_same_view(first, tensor) for tensor, _ in members):
                for _, attributes in members:
                    attributes["same"] = group
                continue
            spans = [_byte_span(tensor) for tensor, _ in members]
            start = min(first for first, _ in spans) // 16 * 16
            size = max(end for _, end in spans) - start
            for (tensor, attributes), (at, _) in zip(members, spans, strict=True):
                attributes["memory"], attributes["stride"] = (
                    (group, size, at - start),
                    tensor.stride(),
                )

    def _sharing(self) -> Iterable[list[Member]]:
        # Computing each storage's address is cheaper than asking torch for the storage.
        starts, tensors = self._addresses, self._tensors
        if any(offsets := list(map(torch.Tensor.storage_offset, tensors))):
            places = zip(starts, offsets, tensors, strict=True)
            starts = [
                at - int(offset) * each.itemsize if offset else at for at, offset, each in places
            ]
        groups: dict[int, list[Member]] = {}
        if len(set(starts)) < len(starts):
            counts = Counter(starts)
            for index, start in enumerate(starts):
                if counts[start] > 1:
                    groups.setdefault(start, []).append((tensors[index], self._attributes[index]))
        return groups.values()


def is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or _view_key(one) == _view_key(other)


def _by_device(members: list[Member]) -> list[list[Member]]:
    """Two devices may use one address."""
    if all(tensor.is_cpu for tensor, _ in members):
        return [members]
    devices = dict.fromkeys(tensor.device for tensor, _ in members)
    groups = ([each for each in members if each[0].device == device] for device in devices)
    return [group for group in groups if len(group) > 1]


def _view_key(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    first, width = int(tensor.storage_offset()), tensor.itemsize
    if tensor.is_contiguous():
        return first * width, first * width + tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return first * width, (first + sum((n - 1) * step for n, step in steps) + 1) * width
