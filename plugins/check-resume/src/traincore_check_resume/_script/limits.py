"""Ending a run at the limit on steps, and its passes at the limits on batches."""

from collections.abc import Iterator
from typing import Any

from traincore import Run, hookimpl
from traincore_check_resume._script.process import ScriptProcess

_PASSES_AFTER_STOP = 3


class Limiter:
    """Stops by a request, and leaves `max_steps` alone, since a schedule may depend on it.

    No hook can end a pass, so it wraps `run.train` and `run.evaluate` and leaves with `break`.
    """

    def __init__(self, process: ScriptProcess) -> None:
        self.has_stopped = False
        self._process = process
        self._limits = process.plan.limits
        self._passes_after_stop = 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        first_step = self._process.first_steps.setdefault(run.folder.name, run.step)
        self._last_step = first_step + self._limits.steps
        self._stop_at_limit(run)
        train, evaluate = run.train, run.evaluate
        vars(run)["train"] = lambda *args, **named: self._training(run, train(*args, **named))
        vars(run)["evaluate"] = lambda *args, **named: self._evaluation(evaluate(*args, **named))

    @hookimpl
    def on_step_start(self, run: Run) -> None:
        self._stop_at_limit(run)

    def _stop_at_limit(self, run: Run) -> None:
        if run.step >= self._last_step:
            self.has_stopped = True
            run.request_stop("the limit of check-resume")
            run.request_checkpoint(on_all_ranks=True)  # which makes all ranks stop at this step

    def _training(self, run: Run, batches: Iterator[Any]) -> Iterator[Any]:
        self._passes_after_stop += self.has_stopped and not run.repeating
        if self._passes_after_stop > _PASSES_AFTER_STOP:
            self._process.note(
                "The script's own loop went on after the last step, so the script was ended "
                "there. A loop that ends on run.stopping lets the rest be checked too."
            )
            raise SystemExit(0)
        limit = self._limits.epoch_batches
        return batches if limit is None else _first_steps(run, batches, limit)

    def _evaluation(self, batches: Iterator[Any]) -> Iterator[Any]:
        limit = self._limits.evaluation_batches
        for count, batch in enumerate(batches, 1):
            yield batch
            if count == limit:
                self._process.note(
                    f"Evaluations were ended after {limit} batches. --evaluation-batches sets that."
                )
                break


def _first_steps(run: Run, batches: Iterator[Any], limit: int) -> Iterator[Any]:
    for batch in batches:
        is_last = run.should_step and run.batch + 1 >= limit
        yield batch
        if is_last:
            break
