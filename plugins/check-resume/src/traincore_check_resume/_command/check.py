"""The check: an unbroken start, then starts that each resume from the kill before."""

import re
import shutil
from pathlib import Path

import traincore
from traincore_check_resume._command import report
from traincore_check_resume._command.comparison import Comparison, is_measurement
from traincore_check_resume._command.kills import choose_kills
from traincore_check_resume._command.launcher import Launcher
from traincore_check_resume._command.start import PointId, Start
from traincore_check_resume._command.summary import Summary
from traincore_check_resume._command.suspects import Suspects
from traincore_check_resume._command.verdict import NotExactError, UncheckedError
from traincore_check_resume._plan import Kill
from traincore_check_resume._trace import Note

_MAX_RUNS_KILLED = 3


class Check:
    """Each start costs an import of torch, so a second unbroken one waits for a difference."""

    def __init__(self, launcher: Launcher) -> None:
        self.notes: dict[str, None] = {}
        """What the user should know besides the verdict, in order and without repeats."""
        self._launcher = launcher
        self._control: Start | None = None
        self._verdicts_of_core: dict[str, None] = {}
        """What the resumes' own checks said, which matters only if this one finds nothing."""

    def run(self) -> str:
        """Return the report of an exact script, or raise a `VerdictError`."""
        self._reference = reference = self._first_start()
        self._launcher.first_steps = {run: it.step for run, it in reference.runs.items()}
        self._comparison = Comparison(reference)
        starts: list[Start] = []
        for kill in (*self._choose_kills(), None):
            starts.append(start := self._next_start(kill, starts[-1] if starts else None))
            self._compare(start)
            if not start.was_killed:
                break
            self._forget_cut_runs(start)
        passed: set[PointId] = {point_id for start in starts for point_id in start.points}
        if missing := self._comparison.first_missing(passed):
            self._require_same(self._second_unbroken_start())
            raise NotExactError(report.not_exact(missing, Suspects(reference, None, starts[-1])))
        if not any(it.is_resumed for start in starts for it in start.runs.values()):
            raise UncheckedError("Cannot check: the script cancels every checkpoint.")
        summary = Summary(self._comparison, self._control, starts[1:], self._launcher.limits.steps)
        self.notes |= dict.fromkeys(summary.notes()) | self._verdicts_of_core
        return summary.text()

    # The starts

    def _start(self, title: str, folders: str, **kills: Kill | None) -> Start:
        start = self._launcher.start(title, folders, **kills)
        self.notes |= dict.fromkeys(note.text for note in start.all(Note))
        for line in start.output_lines():
            if line.startswith("traincore: "):
                is_verdict = "traincore check-resume" in line
                notes = self._verdicts_of_core if is_verdict else self.notes
                notes[f"traincore warned: {line.removeprefix('traincore: ')}"] = None
        return start

    def _first_start(self) -> Start:
        start = self._start(f"unbroken, for up to {self._launcher.limits.steps} steps", "unbroken")
        if start.has_failed:
            if start.has_hung or not start.has_finished_its_runs or not _may_be_our_doing(start):
                raise self._fails_by_itself(start)
            self._note(
                "The script failed after its run had ended, perhaps because the run was short and "
                "in a scratch folder, which run.folder names. What follows was not checked. "
                f"{start.error()}"
            )
        if not start.runs:
            raise UncheckedError(
                "Cannot check: the command entered no traincore.Run. It must start the script on "
                f"this machine, and pass on its environment.{report.output_of(start)}"
            )
        return start

    def _second_unbroken_start(self) -> Start:
        if self._control is None:
            self._control = self._start("unbroken again, to see what differs by itself", "again")
            if self._has_failed(self._control):
                raise self._fails_by_itself(self._control)
        return self._control

    def _next_start(self, kill: Kill | None, previous: Start | None) -> Start:
        follows = previous.kill if previous else None
        goal = f"to be killed {kill.place}" if kill else "to the end"
        title = f"{'resumed' if follows else 'from the beginning'}, {goal}"
        start = self._start(title, "resumed", follows=follows, kill=kill)
        if self._has_failed(start) and follows and _has_failed_in_empty_pass(start, follows.run):
            self._note(
                "A resume from the last batch of a pass failed, and the next start went back to an "
                "older checkpoint. After a pass, read run.metrics and not the loop's variables. "
                f"{start.error()}"
            )
            start = self._start(f"once more, {goal}", "resumed", follows=follows, kill=kill)
        if self._has_failed(start):
            if follows is None:
                raise self._fails_by_itself(start)
            failure = report.failure(start, self._launcher.timeout)
            raise NotExactError(
                f"Not exact: the script was {report.how_it_resumed(start)}. Then it {failure}"
            )
        return start

    def _has_failed(self, start: Start) -> bool:
        """A failure after the runs does not count if the first start had one too."""
        is_known = self._reference.has_failed and start.has_finished_its_runs
        return start.has_hung or (start.has_failed and not is_known)

    def _fails_by_itself(self, start: Start) -> UncheckedError:
        failure = report.failure(start, self._launcher.timeout)
        return UncheckedError(f"Cannot check: by itself, with no kill, the script {failure}")

    def _forget_cut_runs(self, start: Start) -> None:
        """A run that the limit ended has no real end to resume from, so it is trained anew."""
        assert start.kill is not None
        for run in {*filter(start.was_cut, start.runs)} - {start.kill.run}:
            shutil.rmtree(start.folders / run)

    # Where to kill

    def _choose_kills(self) -> list[Kill]:
        reference, by_run = self._reference, {}
        for run, opened in reference.runs.items():
            if kills := choose_kills(reference.points_of(run)):
                if opened.has_store:
                    by_run[run] = kills
                else:
                    self._note(f"The run in {opened.folder} has no store, so it cannot resume.")
        if not by_run:
            raise UncheckedError(self._why_nothing_resumes())
        if len(by_run) > _MAX_RUNS_KILLED:
            self._note(f"Only the first {_MAX_RUNS_KILLED} of {len(by_run)} runs were killed.")
        kills = [kill for each in list(by_run.values())[:_MAX_RUNS_KILLED] for kill in each]
        order = list(reference.points)
        return sorted(kills, key=lambda kill: order.index((kill.run, 0, kill.save_at)))

    def _why_nothing_resumes(self) -> str:
        if any(opened.has_store for opened in self._reference.runs.values()):
            return "Cannot check: no run that has a store trained for two steps or more."
        self.notes.clear()
        return (
            "Cannot check: the script has no plugin that stores checkpoints, so after a kill it "
            "starts from step 1. Add 'checkpoint' to plugins=, and see that TRAINCORE_DISABLE does "
            "not name it."
        )

    # Comparing

    def _compare(self, start: Start) -> None:
        comparison = self._comparison
        if start.follows is None:
            self._require_same(start)
        self._ignore_measurements(start)
        if comparison.first_difference(start) and self._control is None:
            self._require_same(self._second_unbroken_start())
        if difference := comparison.first_difference(start):
            if start.follows is None:
                raise UncheckedError(report.unbroken_starts_differ(difference, self._reference))
            suspects = Suspects(self._reference, self._control, start)
            raise NotExactError(report.not_exact(difference, suspects))

    def _require_same(self, unbroken: Start) -> None:
        """Raise if its state differs from the first start's. Ignore what else does, from now on."""
        comparison = self._comparison
        for difference in comparison.in_state(unbroken):
            if not comparison.is_clock_in_state(difference):
                raise UncheckedError(report.unbroken_starts_differ(difference, self._reference))
            comparison.ignored |= {(difference.run, name) for name in difference.names}
        if not unbroken.was_killed and (missing := comparison.first_missing(unbroken.points)):
            raise UncheckedError(report.unbroken_starts_differ(missing, self._reference))
        comparison.ignored |= {(it.run, it.names[0]) for it in comparison.in_history(unbroken)}

    def _ignore_measurements(self, start: Start) -> None:
        differences = filter(is_measurement, self._comparison.in_history(start))
        self._comparison.ignored |= {(it.run, it.names[0]) for it in differences}

    def _note(self, text: str) -> None:
        self.notes[text] = None


def _may_be_our_doing(start: Start) -> bool:
    """Whether the limit on steps, or the lack of the real folder, may have failed the script."""
    names = "|".join(re.escape(Path(opened.folder).name) for opened in start.runs.values())
    as_path = rf"""[/'"]({names})(?![\w-])|\b({names})(/| does not| is not a)"""
    return bool(re.search(as_path, start.error())) or any(map(start.was_cut, start.runs))


def _has_failed_in_empty_pass(start: Start, run: str) -> bool:
    return "failed_in_empty_pass" in traincore.read_run(start.folders / run).attempts[-1]
