"""Reading and writing the settings of optimizers and schedulers, as plain trees.

An optimizer's are `{"param_groups": [options, ...]}`. A scheduler's are its `state_dict`, and
under `CODE` what describes the parts of it that no checkpoint holds: its class and its functions.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from traincore._changes.merging import Path, is_equal, is_number, plain
from traincore._state import entries

CODE = "code"
GROUPS = "param_groups"

# They say how an update is computed, not what it is, and the saved state is laid out for them.
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_PROGRESS = {
    *("last_epoch", "_step_count", "_last_lr", "T_cur", "T_i"),
    *("best", "num_bad_epochs", "cooldown_counter"),
}
_CLOCK = 1e9  # a larger float is taken for `time.time()`


def of_groups(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {GROUPS: [{k: plain(v) for k, v in g.items() if k not in _NO_SETTINGS} for g in groups]}


def of_scheduler(scheduler: Any) -> dict[str, Any]:
    state = plain(entries.capture({"scheduler": scheduler})["scheduler"])
    return (state if isinstance(state, dict) else {}) | {CODE: _code_of(scheduler)}


def set_groups(optimizer: Any, settings: Mapping[str, Any]) -> None:
    for group, options in zip(optimizer.param_groups, settings[GROUPS], strict=False):
        for key, value in options.items():
            if key in group and not is_equal(plain(group[key]), value):
                if isinstance(group[key], torch.Tensor):  # a compiled step keeps its address
                    group[key].fill_(value)
                else:
                    group[key] = value


def load_contents(thing: Any, contents: Any) -> None:
    entries.restore({"the setting": thing}, {"the setting": contents}, {}, "the new settings")


def is_progress(path: Path) -> bool:
    """Whether a value of one of torch's schedulers tells how far it has come."""
    return not _PROGRESS.isdisjoint(path)


def _code_of(scheduler: Any) -> dict[str, Any]:
    code: dict[str, Any] = {"class": type(scheduler).__name__}
    for name, value in getattr(scheduler, "__dict__", {}).items():
        for index, each in enumerate(value[:16] if type(value) in (list, tuple) else [value]):
            if isinstance(each, FunctionType | functools.partial):
                code[f"{name}[{index}]"] = _numbers_of(each)
            elif name == "_schedulers":
                code[f"{name}[{index}]"] = _code_of(each)
    return code


def _numbers_of(function: Any) -> dict[str, Any]:
    """The numbers that a function was given, names or spells out."""
    if isinstance(function, functools.partial):
        values = {f"argument {i}": each for i, each in enumerate(function.args)} | function.keywords
    else:
        code = function.__code__
        values = {name: function.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                values[name] = cell.cell_contents
        written = filter(is_number, (*code.co_consts, *(function.__defaults__ or ())))
        values |= {f"constant {index}": each for index, each in enumerate(written)}
    return {name: plain(v) for name, v in values.items() if is_number(v) and abs(v) < _CLOCK}
