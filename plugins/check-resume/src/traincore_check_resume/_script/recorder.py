"""Writing a run's points to the trace, and saving and waiting for the kill where the plan says."""

from collections import Counter
from typing import Any

from traincore import Outcome, Run, hookimpl
from traincore_check_resume._script import checksums
from traincore_check_resume._script.isolation import has_store
from traincore_check_resume._script.limits import Limiter
from traincore_check_resume._script.process import ScriptProcess
from traincore_check_resume._script.variables import ScriptVariables
from traincore_check_resume._trace import (
    Closed,
    Opened,
    Point,
    ReadyForKill,
    StepReached,
    VariableValue,
)


class PointRecorder:
    """Its hooks run before the others' at a beginning, and after them at an end."""

    def __init__(self, process: ScriptProcess, limiter: Limiter, real_folder: str) -> None:
        self._process = process
        self._limiter = limiter
        self._real_folder = real_folder
        self._variables = ScriptVariables()
        self._sent: dict[str, VariableValue] = {}
        self._step: dict[str, Any] = {}
        self._evaluations = Counter[tuple[str, int, int]]()
        self._is_save_requested = self._is_past_save = self._is_killed_in_evaluation = False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._name = name = run.folder.name
        self._origin: dict[str, Any] = {"run": name, "rank": run.rank}
        kill = self._process.plan.kill
        self._save_at, self._kill_at = None, None
        if kill is not None and kill.run == name:
            self._save_at, self._kill_at = kill.save_at, kill.kill_at
        self._process.openings[name] += 1
        opened = Opened(
            **self._origin,
            folder=self._real_folder,
            step=run.step,
            has_store=has_store(run.plugin_manager),
            is_resumed=run.resumed,
        )
        self._process.send(opened)

    @hookimpl(tryfirst=True)
    def on_step_start(self, run: Run) -> None:
        self._is_past_save = self._is_save_requested
        self._step = self._look(run)

    @hookimpl(tryfirst=True)
    def on_batch_start(self, run: Run, batch: Any) -> None:
        if run.phase == "train" and "batch" not in self._step:
            self._step["batch"] = self._variables.checksum(batch)

    @hookimpl(trylast=True)
    def on_batch_end(self, run: Run) -> None:
        if run.phase != "train":
            text = f"step {run.step}, {run.phase} batch {run.batch + 1}"
            self._process.send(StepReached(**self._origin, text=text))
            self.on_evaluation_finishing(run)
        elif "locals_after" not in self._step:
            self._step["locals_after"] = self._variables.look_at_locals()

    @hookimpl(trylast=True)
    def on_step_end(self, run: Run) -> None:
        key = f"step {run.step}"
        self._record(run, "step", key, batches=run.batch + 1, **self._step)
        self._follow_plan(run, key)

    @hookimpl(tryfirst=True)
    def on_evaluation_start(self, run: Run) -> None:
        if run.repeating:
            return
        self._is_past_save = self._is_save_requested
        self._evaluations[place := (run.phase, run.step, run.epoch)] += 1
        key = f"evaluation {place} {self._evaluations[place]}"
        self._record(run, "evaluation", key, **self._look(run))
        self._is_killed_in_evaluation = key == self._kill_at

    @hookimpl
    def on_evaluation_finishing(self, run: Run) -> None:
        if self._is_killed_in_evaluation:
            self._wait_for_kill(run)

    @hookimpl(trylast=True)
    def on_epoch_end(self, run: Run) -> None:
        key = f"epoch {run.epoch} at step {run.step}"
        self._record(run, "epoch", key, **self._look(run))
        self._follow_plan(run, key)

    @hookimpl
    def on_checkpoint_start(self, run: Run) -> None:
        if self._is_past_save:  # or the resume would go on from another place than the plan's
            run.cancel_checkpoint()

    @hookimpl(trylast=True)
    def on_run_end(self, run: Run, outcome: Outcome) -> None:
        has_failed = outcome in ("failed", "interrupted")
        if not has_failed:
            key = f"end {self._process.openings[self._name]} at step {run.step}"
            self._record(run, "end", key, **self._look(run))
        was_cut = self._limiter.has_stopped
        self._process.send(Closed(**self._origin, has_failed=has_failed, was_cut=was_cut))

    def _look(self, run: Run) -> dict[str, Any]:
        return {
            "frames": self._variables.frames(),
            "now": self._variables.look(run.state),
            "generators": checksums.global_generators(),
        }

    def _record(
        self, run: Run, kind: Any, key: str, now: dict[str, VariableValue], **fields: Any
    ) -> None:
        changes: dict[str, VariableValue | None] = dict.fromkeys(self._sent.keys() - now.keys())
        changes |= {name: value for name, value in now.items() if self._sent.get(name) != value}
        self._sent = now
        point = Point(
            **self._origin,
            kind=kind,
            key=key,
            step=run.step,
            epoch=run.epoch,
            state={} if kind == "evaluation" else checksums.state_checksums(run.state),
            is_on_cpu=checksums.is_on_cpu(run.state),
            variables=changes,
            **fields,
        )
        self._process.send(point)

    def _follow_plan(self, run: Run, key: str) -> None:
        if key == self._save_at:
            self._is_save_requested = True
            run.request_checkpoint(on_all_ranks=True)
        elif key == self._kill_at:
            self._wait_for_kill(run)

    def _wait_for_kill(self, run: Run) -> None:
        if run.rank == 0:  # the other ranks go on until they need this one
            run.checkpoints()  # which waits for the commit
            self._process.send(ReadyForKill(**self._origin))
            self._process.wait_for_kill()
