"""The report of an exact script: where it was killed, and what the check did not cover."""

from collections.abc import Iterator
from dataclasses import dataclass

from traincore_check_resume._command.comparison import Comparison, listed
from traincore_check_resume._command.kills import EPOCH_END, EVALUATION
from traincore_check_resume._command.report import how_it_resumed
from traincore_check_resume._command.start import Start
from traincore_check_resume._command.suspects import Suspects


@dataclass(frozen=True)
class Summary:
    """`resumed` holds the starts that followed a kill."""

    comparison: Comparison
    control: Start | None
    resumed: list[Start]
    step_limit: int

    def text(self) -> str:
        reference = self.comparison.reference
        steps = sum(it.kind == "step" and not it.rank for it in reference.points.values())
        lines = [f"Exact: the state and the history match an unbroken run's in all {steps} steps."]
        for run, opened in reference.runs.items():
            where = f"{opened.folder}: " if len(reference.runs) > 1 else ""
            lines += [f"  {where}{how_it_resumed(start)}" for start in self._resumes_of(run)]
        return "\n".join(lines)

    def notes(self) -> Iterator[str]:
        reference = self.comparison.reference
        for run in filter(self._resumes_of, filter(reference.was_cut, reference.runs)):
            yield from self._not_reached(run)
            yield from self._lost_objects(run)
        if names := sorted({name.partition("/")[2] or name for _, name in self.comparison.ignored}):
            yield f"These were taken for clocks and the like, and left out: {listed(names, 8)}."

    def _resumes_of(self, run: str) -> list[Start]:
        return [start for start in self.resumed if start.follows and start.follows.run == run]

    def _not_reached(self, run: str) -> Iterator[str]:
        runs = self.comparison.reference.runs
        steps = f"the first {self.step_limit} steps"
        steps += f" of {runs[run].folder}" if len(runs) > 1 else ""
        reached = {start.follows.place for start in self._resumes_of(run) if start.follows}
        if missing := [place for place in (EPOCH_END, EVALUATION) if place not in reached]:
            shorter = f", or pass --epoch-batches {max(self.step_limit // 3, 2)}"
            yield (
                f"No kill came {' or '.join(missing)}, because {steps} have none. If the script "
                f"has one later, raise --steps{shorter if EPOCH_END in missing else ''}."
            )
        if not self.comparison.has_trained(run):
            yield (
                f"No tensor in the state changed in {steps}, so they show little. If learning "
                "starts later, raise --steps."
            )

    def _lost_objects(self, run: str) -> Iterator[str]:
        for start in self._resumes_of(run):
            suspects = Suspects(self.comparison.reference, self.control, start)
            steps = [point for point in start.points_of(run) if point.kind == "step"]
            for holder in suspects.unsaved_at(steps[-1]) if steps else ():
                yield (
                    f"`{holder}` is lost in a resume. That did no harm in these steps, but may in "
                    "later ones. Add it to the run's state."
                )
