"""The Trainer's own part of a checkpoint: its counters, its running loss and its callbacks."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from traincore_transformers._logs import is_timing

# The other fields of `TrainerState` follow from the arguments, which a new start may change.
_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step"),
)


class TrainerProgress:
    """How far the Trainer has come, with the sums from which it makes its next logs."""

    def __init__(self, trainer: Trainer, attributes: Iterable[str]) -> None:
        self.batches_done = 0
        """How many batches of the open epoch have been fetched."""
        self.has_data = True
        """False once the open epoch's loader has run out."""
        self.is_epoch_over = False
        """Whether the Trainer has finished the open epoch, with its `on_epoch_end`."""
        self._trainer = trainer
        self._attributes = attributes

    def reset_epoch(self) -> None:
        self.batches_done, self.has_data, self.is_epoch_over = 0, True, False

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        log_history = [
            {name: value for name, value in logs.items() if not is_timing(name)}
            for logs in trainer.state.log_history
        ]
        return {
            "in_epoch": [self.batches_done, self.has_data, self.is_epoch_over],
            "fields": {name: getattr(trainer.state, name) for name in _FIELDS},
            "log_history": json.dumps(log_history, default=_as_json),
            "attributes": {k: getattr(trainer, k) for k in self._attributes if hasattr(trainer, k)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.batches_done, self.has_data, self.is_epoch_over = state["in_epoch"]
        vars(self._trainer.state).update(state["fields"])
        self._trainer.state.log_history = json.loads(state["log_history"])
        for name, value in state["attributes"].items():
            setattr(self._trainer, name, value)


class CallbackStates:
    """The state of each callback that has `state_dict` or is an `ExportableState`.

    They are restored in place, and may come and go between starts.
    """

    def __init__(self, callbacks: Iterable[object]) -> None:
        self._callbacks: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in callbacks:
            if _has_state_dict(callback) or isinstance(callback, ExportableState):
                counts[name := type(callback).__name__] += 1
                self._callbacks[f"{name}-{counts[name]}"] = callback
        self._first_arguments = {
            name: deepcopy(callback.state().get("args", {}))
            for name, callback in self._callbacks.items()
            if not _has_state_dict(callback)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: callback.state_dict() if _has_state_dict(callback) else self._exported(name)
            for name, callback in self._callbacks.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._callbacks.keys() & state.keys():
            if _has_state_dict(callback := self._callbacks[name]):
                callback.load_state_dict(state[name])
            else:
                for attribute, value in state[name].items():
                    setattr(callback, attribute, value)

    def _exported(self, name: str) -> dict[str, Any]:
        """Its attributes, and the arguments that training changed. The rest are the script's."""
        state, first = self._callbacks[name].state(), self._first_arguments[name]
        changed = {k: v for k, v in state.get("args", {}).items() if v != first.get(k)}
        return {**changed, **state.get("attributes", {})}


def _has_state_dict(callback: object) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _as_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
