"""Undoing the optimizer steps that a `state_dict` takes.

torch's `get_state_dict` steps an optimizer that has no state yet, with a learning rate of zero.
Adam counts that step, so a look at the state before training would change the weights.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextmanager
def undoing_first_steps() -> Iterator[None]:
    """An optimizer that takes its first step in here, on this thread, has no state afterwards."""
    stepped, thread = [], threading.current_thread()

    def note_step(optimizer: Optimizer, *_: object) -> None:
        if threading.current_thread() is thread and not optimizer.state:
            stepped.append(optimizer)

    try:
        with register_optimizer_step_pre_hook(note_step):
            yield
    finally:
        for optimizer in stepped:
            optimizer.state.clear()
