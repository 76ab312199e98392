"""A checkpoint's scores: the metrics that were measured on exactly the weights that it holds."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from traincore import Run
from traincore_checkpoint._parameters import SavedTensors


class CurrentScores:
    """The metrics that were measured at one step, since the saved weights last changed."""

    def __init__(self) -> None:
        self._step = 0
        self._values: dict[str, float] = {}
        self._saved: SavedTensors | None = None
        self._entry_count = 0
        self._hook: RemovableHandle | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "values": self._values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step, self._values = state["step"], dict(state["values"])

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._step, self._values, self._saved = step, {**self.at(step), **metrics}, None

    def at(self, step: int) -> dict[str, float]:
        return self._values if step == self._step else {}

    def watch_optimizers(self, run: Run) -> None:
        """From now on, drop the scores when an optimizer changes a tensor of the run's state.

        torch calls the hook for every optimizer in the process, also inside a wrapper.
        """

        def after_step(optimizer: Optimizer, *_: object) -> None:
            if self.at(run.step) and self._saved_tensors(run.state).are_changed_by(optimizer):
                self._values, self._saved = {}, None

        self._hook = register_optimizer_step_post_hook(after_step)

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._saved = None

    def _saved_tensors(self, state: Mapping[str, Any]) -> SavedTensors:
        """Cached, because a probe may take thousands of steps after one evaluation."""
        if self._saved is None or self._entry_count != len(state):
            self._saved, self._entry_count = SavedTensors(state), len(state)
        return self._saved
