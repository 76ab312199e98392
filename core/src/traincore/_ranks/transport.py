"""One round of messages between all ranks, on a gloo group of our own.

The group is ours, and on the CPU, so a round can neither collide with the user's collectives nor
wait for a device. Everything is gathered on rank 0 and broadcast from there: gloo's all-reduce and
all-gather go round a ring, which takes three to five times as long on two to eight ranks.
"""

import hashlib
import pickle
from collections import deque
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from traincore._types.errors import RankError
from traincore._utils.messages import describe


class Round(NamedTuple):
    """What one round delivered to this rank."""

    maxima: list[int]
    for_all: list[list[Any]]
    """Each rank's messages to everyone."""
    for_rank_zero: list[list[Any]]
    """Each rank's messages to rank 0; empty on the other ranks."""


def ranks_of_process() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class GlooTransport:
    """Carries each round: the maxima of some numbers, and pickled messages."""

    def __init__(self, timeout: float) -> None:
        self._group: Any = _new_gloo_group(timeout)
        self._rank, self._size = ranks_of_process()
        # Kept so that gloo's threads are not the last to hold a tensor. Freeing it takes the GIL,
        # which torch 2.6 holds while it ends the group and joins those threads.
        self._latest_work: deque[Any] = deque(maxlen=8)

    def round(self, numbers: list[int], for_all: list[Any], for_rank_zero: list[Any]) -> Round:
        """Only the numbers travel if all ranks say the same, or nothing, as they mostly do."""
        public, private = (pickle.dumps(sent) if sent else b"" for sent in (for_all, for_rank_zero))
        # Rank 0's messages can be long, so the other ranks' are not padded to their size.
        own, first = (public, b"") if self._rank else (b"", public)
        digest = int.from_bytes(hashlib.blake2b(public, digest_size=7).digest()) if public else 0
        fields = [digest, -digest, len(first), len(own), len(private), *numbers]
        highest, negated_lowest, first_size, own_size, private_size, *maxima = self._maxima(fields)
        if highest == -negated_lowest:
            by_rank = [pickle.loads(public)] * self._size if public else []
        else:
            sizes = [first_size, *[own_size] * (self._size - 1)]
            others = self._gather(_padded(own, own_size))[1:] if own_size else []
            joined = b"".join([first, *(each.numpy().data for each in others)])
            received = self._broadcast(_padded(joined, sum(sizes)))
            by_rank = list(map(_messages, torch.split(received, sizes)))
        rank_zeros = self._gather(_padded(private, private_size)) if private_size else []
        return Round(maxima, by_rank, list(map(_messages, rank_zeros)))

    def close(self) -> None:
        """Any rank that waits for this one in a round then fails."""
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():  # else it went with the user's group
            dist.destroy_process_group(group)
        del group  # before the work, so that it ends its threads while that is still held
        self._latest_work.clear()

    def _maxima(self, numbers: list[int]) -> list[int]:
        own = torch.tensor(numbers, device="cpu")
        gathered = self._gather(own)
        return self._broadcast(torch.stack(gathered).amax(0) if gathered else own).tolist()

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor on rank 0, and none on the others."""
        gathered = [] if self._rank else list(own.new_empty(self._size, len(own)))
        self._wait(self._group.gather([gathered] if gathered else [], [own]))
        return gathered

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self._wait(self._group.broadcast(tensor, 0))
        return tensor

    def _wait(self, work: Any) -> None:
        self._latest_work.append(work)
        work.wait()


def _new_gloo_group(timeout: float) -> Any:
    # A new group inherits the `device_id` of `init_process_group`, and gloo has none for an XPU.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise RankError(
            f"Rank {dist.get_rank()} cannot link to the others over gloo ({describe(error)}). "
            "Every rank must enter the Run. Gloo needs a network interface that all nodes can "
            "reach, even if NCCL works: name one in GLOO_SOCKET_IFNAME, such as eth0."
        ) from error
    finally:
        world.bound_device_id = device


def _padded(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


def _messages(buffer: torch.Tensor) -> list[Any]:
    # Pickle, as in torch's own object collectives: the ranks are one program.
    return list(pickle.loads(buffer.numpy().data)) if len(buffer) and buffer[0] else []
