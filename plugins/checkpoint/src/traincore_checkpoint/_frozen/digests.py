"""Digests of tensors' contents. A digest is the same on every device, and for every stride."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
import torch
import xxhash

_PARALLEL_BYTES = 16 << 20
_MAX_THREADS = 8
_WORDS = 1 << 21  # in one part of a fingerprint; the device needs 16 spare bytes for each


class HostTensor(NamedTuple):
    """A tensor's bytes in CPU memory. Reading them calls nothing of torch's."""

    dtype: torch.dtype
    shape: torch.Size
    data: memoryview

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """A view of the tensor, or a copy if it is not contiguous or not on the CPU."""
        dense = tensor.detach().cpu().contiguous()
        # `numpy()` would make the storage unresizable for good, which FSDP and `overlap` mind.
        layout = {"data": (dense.data_ptr(), True), "typestr": "|u1", "shape": (dense.nbytes,)}
        array = SimpleNamespace(__array_interface__={"version": 3, **layout}, owner=dense)
        return cls(dense.dtype, dense.shape, np.asarray(array).data)

    def digest(self) -> str:
        digest = xxhash.xxh3_128(f"{self.dtype}{list(self.shape)}".encode())
        digest.update(self.data)
        return digest.hexdigest()

    def copy(self) -> Self:
        return self._replace(data=memoryview(bytearray(self.data)))

    def as_tensor(self) -> torch.Tensor:
        """Only for a copy, whose memory the tensor shares."""
        return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape)


def digest_of(tensor: torch.Tensor) -> str:
    return HostTensor.of(tensor).digest()


class Digester:
    """Digests the same tensors again and again.

    Moving a tensor off a GPU would cost as much as saving it. So the GPU computes a fingerprint,
    and only a tensor with a new fingerprint is moved.
    """

    def __init__(self) -> None:
        self._by_fingerprint: dict[object, str] = {}

    def digests(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        keys = _fingerprints({i: each for i, each in enumerate(tensors) if _is_on_device(each)})
        found = {i: self._by_fingerprint[k] for i, k in keys.items() if k in self._by_fingerprint}
        found |= {i: digest_of(tensors[i]) for i in keys if i not in found}
        self._by_fingerprint = {key: found[i] for i, key in keys.items()}
        on_host = [i for i in range(len(tensors)) if i not in keys]
        found |= zip(on_host, _in_parallel([tensors[i] for i in on_host]), strict=True)
        return [found[i] for i in range(len(tensors))]


def _is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def _in_parallel(tensors: list[torch.Tensor]) -> list[str]:
    """xxhash releases the GIL, and training's threads are idle meanwhile."""
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    if threads == 1 or sum(each.nbytes for each in tensors) < _PARALLEL_BYTES:
        return list(map(digest_of, tensors))
    with ThreadPoolExecutor(threads, "traincore-digest") as pool:
        return list(pool.map(digest_of, tensors))


def _fingerprints(tensors: dict[int, torch.Tensor]) -> dict[int, object]:
    """Sums of each tensor's 32-bit words times random odd numbers, modulo 2**64.

    A change of one word always changes its sum, and any other does but for a chance of 2**-32.
    """
    fingerprints: dict[int, object] = {}
    for device in {each.device for each in tensors.values()}:
        here = {i: each for i, each in tensors.items() if each.device == device}
        factors = _factors(device)
        sums = {
            i: [(part * factors[: len(part)]).sum() for part in torch.split(_words(each), _WORDS)]
            for i, each in here.items()
        }
        values = iter(torch.stack([each for parts in sums.values() for each in parts]).tolist())
        for i, each in here.items():
            fingerprints[i] = each.dtype, each.shape, *(next(values) for _ in sums[i])
    return fingerprints


def _factors(device: torch.device) -> torch.Tensor:
    """Made anew each time, so that they take none of the device's memory during training."""
    generator = torch.Generator(device).manual_seed(0)
    factors = torch.empty(_WORDS, dtype=torch.int64, device=device)
    return factors.random_(-(1 << 63), None, generator=generator).bitwise_or_(1)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
