"""Stand-ins for the parts of CUDA whose logic can be tested on the CPU."""

import threading

import torch


class Generator(torch.Generator):
    def __new__(cls, index):
        return super().__new__(cls)

    def __init__(self, index):
        self.index = index
        self.manual_seed(0)

    @property
    def device(self):
        return torch.device("cuda", self.index)


def install(monkeypatch, current, count):
    """Make torch report `count` devices. Returns the generator of the current one."""
    generators = tuple(map(Generator, range(count)))
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    return generators[current]


class OnDevice(torch.Tensor):
    """A logged value that passes for a CUDA tensor."""

    is_cuda = True


class SlowCopy:
    """Takes the place of `CudaCopy`. No copy is done until `device_is_free` is set.

    A NaN stands for a value whose device has failed.
    """

    device_is_free = threading.Event()

    def __init__(self, source):
        self.tensor = source.as_subclass(torch.Tensor).clone()

    def is_done(self):
        if self.tensor.isnan():
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self.device_is_free.is_set()

    def synchronize(self):
        self.device_is_free.wait()
