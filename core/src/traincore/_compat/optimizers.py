"""The insides of torch's optimizers and learning-rate schedulers."""

from typing import Any


def mark_stepped(optimizer: object) -> None:
    """Keep a scheduler from warning that this restored optimizer has never stepped."""
    vars(optimizer)["_opt_called"] = True


def last_rates(scheduler: object) -> list[Any] | None:
    """The rates that the scheduler set last. `get_last_lr` raises if there are none."""
    return getattr(scheduler, "_last_lr", None)
