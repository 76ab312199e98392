"""Calling a function before torch next writes to a storage, through a hook that Python lacks.

A C++ `StorageImpl` has a slot for one function, its materializer. torch calls it before handing
out a writable pointer, whichever operator asks, and then empties the slot. `torch._lazy_clone`
uses the slot too, but its function moves the live tensor to new memory, and cannot wait instead.

The slot has no binding, so it is set with ctypes. Nothing is assumed about the layout: the slot is
where a lazy clone leaves the address of torch's own function, and it is tried before it is used.
"""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

_TORCHS_FUNCTION = "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS_SEARCHED = 12

_functions: dict[int, Callable[[], None]] = {}
"""By the address of the `StorageImpl`."""
os.register_at_fork(after_in_child=_functions.clear)  # a child writes to its own memory


def _before_write(storage: int) -> None:
    if function := _functions.get(storage):
        function()


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_before_write)
_CALLBACK_ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value


@dataclass(frozen=True)
class WriteHook:
    """Where a `StorageImpl` has its slot, and the flag that makes torch look at the slot."""

    slot: int
    flag: int
    torchs_function: int

    @classmethod
    def find(cls) -> Self | None:
        """The hook, or None if this torch has none that works."""
        try:
            hook = cls(*_search())
            _hide_from_compiler(_before_write)
            probe, calls = torch.zeros(1, device="cpu"), []
            is_held = hook.hold_memory(probe) is not None
        except (AttributeError, OSError, RuntimeError, TypeError, ValueError):
            return None
        hook.set(probe.untyped_storage(), lambda: calls.append(True))
        probe.add_(1)
        return hook if not hook.clear(probe.untyped_storage()) and calls and is_held else None

    def set(self, storage: torch.UntypedStorage, function: Callable[[], None]) -> bool:
        """Call `function` before the next write, on the writer's thread. False if it is taken.

        Keep the storage alive until `clear`. torch never sees an exception from `function`.
        """
        slot = self._slot_of(storage)
        if slot.value is not None:
            return False
        _functions[storage._cdata] = function
        slot.value = _CALLBACK_ADDRESS
        ctypes.c_bool.from_address(storage._cdata + self.flag).value = True
        return True

    def clear(self, storage: torch.UntypedStorage) -> bool:
        """Remove the function, from any thread. Returns False if a write has gone past it."""
        slot = self._slot_of(storage)
        if was_set := slot.value == _CALLBACK_ADDRESS:
            slot.value = None  # the flag may stay: it only makes torch look
        _functions.pop(storage._cdata, None)
        return was_set

    def hold_memory(self, tensor: torch.Tensor) -> object | None:
        """An object that keeps the tensor's present memory allocated, or None if there is none.

        `resize_` frees memory without calling the hook. A lazy clone shares the ownership, and with
        the slot emptied again, the tensor goes on writing in place.
        """
        if (slot := self._slot_of(tensor.untyped_storage())).value is not None:
            return None
        try:
            if torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
                slot.value = self.torchs_function  # torch expects this of an earlier clone's source
            return torch._lazy_clone(tensor)
        except RuntimeError:  # it is another allocator's memory, such as pinned memory
            return None
        finally:
            slot.value = None

    def _slot_of(self, storage: torch.UntypedStorage) -> ctypes.c_void_p:
        return ctypes.c_void_p.from_address(storage._cdata + self.slot)


def identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def _search() -> tuple[int, int, int]:
    """Find the slot and the flag by what a lazy clone changes. This only reads."""
    symbol = getattr(ctypes.CDLL(torch._C.__file__), _TORCHS_FUNCTION)
    function = ctypes.cast(symbol, ctypes.c_void_p).value or 0
    probe = torch.zeros(1, device="cpu")
    start = probe.untyped_storage()._cdata
    before = ctypes.string_at(start, _WORDS_SEARCHED * _WORD)
    torch._lazy_clone(probe)
    after = ctypes.string_at(start, len(before))
    slot = _WORD * memoryview(after).cast("P").tolist().index(function)
    (flag,) = (at for at in range(slot - _WORD, slot) if (before[at], after[at]) == (0, 1))
    return slot, flag, function


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """Like `torch.compiler.disable`, which would spend seconds on importing the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
