"""One round of messages between all ranks, on a gloo group of our own.

The group is ours, and on the CPU, so a round can neither collide with the user's collectives nor
wait for a device.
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
        """It is one small all-reduce if all ranks say the same, or nothing, as they mostly do."""
        public, private = (pickle.dumps(sent) if sent else b"" for sent in (for_all, for_rank_zero))
        # Rank 0's messages are broadcast. Every rank's share of an all-gather would be as long.
        own, first = (public, b"") if self._rank else (b"", public)
        digest = int.from_bytes(hashlib.blake2b(public, digest_size=7).digest()) if public else 0
        fields = [digest, -digest, len(first), len(own), len(private), *numbers]
        header = torch.tensor(fields, device="cpu")
        self._wait(self._group.allreduce(header, dist.ReduceOp.MAX))
        highest, negated_lowest, first_size, own_size, private_size, *maxima = header.tolist()
        if highest == -negated_lowest:
            by_rank = [pickle.loads(public)] * self._size if public else []
        else:
            gathered = self._buffers(own_size)
            if own_size:
                self._wait(self._group.allgather(gathered, _padded(own, own_size)))
            if first_size:
                gathered[:1] = [_padded(first, first_size)]
                self._wait(self._group.broadcast(gathered[0], 0))
            by_rank = list(map(_messages, gathered))
        rank_zeros = [] if self._rank else self._buffers(private_size)
        if private_size:
            outputs = [rank_zeros] if rank_zeros else []
            self._wait(self._group.gather(outputs, [_padded(private, private_size)]))
        return Round(maxima, by_rank, list(map(_messages, rank_zeros)))

    def close(self) -> None:
        if dist.is_initialized():  # else the user's destroy_process_group took ours with it
            dist.destroy_process_group(self._group)
        self._group = None
        self._latest_work.clear()

    def _wait(self, work: Any) -> None:
        self._latest_work.append(work)
        work.wait()

    def _buffers(self, size: int) -> list[torch.Tensor]:
        count = self._size if size else 0
        return [torch.empty(size, dtype=torch.uint8, device="cpu") for _ in range(count)]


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
    return list(pickle.loads(buffer.numpy().data)) if buffer[0] else []
