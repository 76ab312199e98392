"""From the Trainer's logs to the values of records."""

from collections.abc import Mapping
from numbers import Real

import torch

from traincore import Media, is_evaluation

# Timings would make the history of a resumed run differ from that of an unbroken one.
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")
_POSITION = ("epoch", "step")  # every record has its own


def evaluation_name(metric_key_prefix: str) -> str:
    """The phase of an evaluation. `eval` becomes `val`, which plugins look for by default."""
    name = "val" if metric_key_prefix == "eval" else metric_key_prefix.replace("/", "_")
    return name if is_evaluation(name) else f"{name}_set"


def is_timing(name: str) -> bool:
    return name.endswith(_TIMINGS)


def loggable(logs: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """The numbers and media among the logs, with the prefix taken off their names."""
    return {
        name.removeprefix(prefix): value
        for name, value in logs.items()
        if name not in _POSITION and not is_timing(name) and _can_be_logged(value)
    }


def _can_be_logged(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, Real | Media)
