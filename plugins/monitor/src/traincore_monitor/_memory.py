"""The memory that this process uses."""

import psutil  # type: ignore[import-untyped, unused-ignore]
import torch

_MIB = 1 << 20


def memory_in_use() -> dict[str, float]:
    used = {"cpu_memory_mib": psutil.Process().memory_info().rss / _MIB}
    # Asking earlier would initialise CUDA. The peak is never reset, because the script may read it.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices = range(torch.cuda.device_count())
        used["gpu_memory_mib"] = sum(map(torch.cuda.memory_allocated, devices)) / _MIB
        used["gpu_peak_memory_mib"] = sum(map(torch.cuda.max_memory_allocated, devices)) / _MIB
    return used
