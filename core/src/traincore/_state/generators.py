"""The states of random generators, as plain values that a store can hold."""

import random
import struct
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from traincore._compat.generators import mps_generator

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def get_state(generator: Any) -> Any:
    """The state of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _with_bytes(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, struct.pack(f"{len(words)}I", *words), gauss
    return _with_bytes(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_byte_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    elif hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, tuple(array("I", words)), gauss))
    else:
        generator.set_state(_with_arrays(state))


def host_generators() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def global_generators() -> dict[str, Any]:
    """Python's, NumPy's and torch's, with those of each accelerator that is in use."""
    generators = host_generators()
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            generators |= {str(each.device): each for each in backend.default_generators}
    if torch.backends.mps.is_available():
        generators["mps"] = mps_generator()
    return generators


def capture(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in generators.items()}


def restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Of two names for one generator, the later wins."""
    for name, generator in generators.items():
        if name in states:
            set_state(generator, states[name])


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo whatever is drawn from the host's generators inside."""
    states = capture(host_generators())
    try:
        yield
    finally:
        if capture(host_generators()) != states:
            restore(host_generators(), states)


def start_accelerators(states: Mapping[str, Any]) -> None:
    """Initialise the back ends whose generators were saved, so that those can be restored."""
    for name, backend in (("cuda:0", torch.cuda), ("xpu:0", torch.xpu)):
        if name in states and backend.is_available():
            backend.init()


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _with_bytes(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _with_bytes(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _with_arrays(value) for key, value in state.items()}
    return np.frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else state
