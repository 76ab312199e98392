"""Hearing of every optimizer's steps for a while, through one hook that all runs share.

With a hook for each run, one run could change torch's table of hooks while another thread goes
through it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

Listener = Callable[[torch.optim.Optimizer], None]

_lock = threading.Lock()
_listeners: tuple[Listener, ...] = ()
_handles: list[RemovableHandle] = []


def listen(listener: Listener) -> None:
    global _listeners
    with _lock:
        if listener not in _listeners:
            _listeners += (listener,)
        if not _handles:
            _handles.append(register_optimizer_step_post_hook(_after_step))


def stop_listening(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(each for each in _listeners if each != listener)
        if _handles and not _listeners:
            _handles.pop().remove()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            listener(optimizer)
