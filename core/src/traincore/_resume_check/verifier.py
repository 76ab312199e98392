"""On rank 0: storing every rank's fingerprints, and reaching the resume's result."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from traincore._resume_check.comparison import RankComparison, StepDifference
from traincore._resume_check.fingerprints import Fingerprint, FingerprintFile
from traincore._utils.messages import warn


@dataclass(frozen=True)
class Verdict:
    """What the check has found so far."""

    result: str = "unchecked"
    steps: tuple[int, ...] = ()
    has_rounding: bool = False
    is_final: bool = False


class Verifier:
    """Takes fingerprints from any thread, and reports each change of the verdict."""

    def __init__(self, folder: Path, attempt: int, report: Callable[[Verdict], None]) -> None:
        self._folder = folder
        self._file = FingerprintFile(folder, attempt)
        self._report = report
        self._lock = threading.Lock()
        self._verdict = Verdict(is_final=True)
        self._expected: dict[tuple[int, int], Fingerprint] = {}
        self._comparisons: dict[int, RankComparison] = {}
        self._steps: set[int] = set()
        self._is_warned = False

    def expect(self, attempt: int | None, after_step: int) -> list[int]:
        """Begin to check a resume against this attempt, if any. Returns the steps to compare.

        It must be the attempt that saved the checkpoint. One that only resumed from it may have
        gone wrong in the same way as this one.
        """
        if attempt is not None:
            earlier = FingerprintFile(self._folder, attempt)
            earlier.delete_earlier_attempts()
            self._expected = {(f.step, f.rank): f for f in earlier.read() if f.step > after_step}
        self._verdict = Verdict()
        if not self._expected:
            self._conclude("unchecked")
        return sorted({step for step, _ in self._expected})

    def cancel(self) -> None:
        """New settings were applied, so the redone steps are meant to differ."""
        with self._lock:
            if not self._verdict.is_final:
                self._conclude("unchecked")

    def start(self, fingerprint: Fingerprint, *, is_restored: bool) -> None:
        """Take a rank's fingerprint at the checkpoint's position."""
        with self._lock:
            self._comparisons[fingerprint.rank] = RankComparison(fingerprint)
            if not is_restored and not self._verdict.is_final:  # the read-back has warned
                self._conclude("differs")

    def add(self, fingerprint: Fingerprint, *, is_warned: bool) -> None:
        """Store and compare a step. After another warning, a difference needs none of its own."""
        with self._lock:
            self._is_warned |= is_warned
            self._file.append(fingerprint)
            before = self._expected.pop((fingerprint.step, fingerprint.rank), None)
            if before is None or self._verdict.is_final:
                return
            self._steps.add(fingerprint.step)
            if difference := self._comparisons[fingerprint.rank].compare(before, fingerprint):
                self._conclude("differs", difference)
            elif not self._expected:
                self._conclude_from_suspects()
            elif self._verdict.result == "unchecked" and not self._suspects():
                self._verdict = Verdict("verified")  # it stands if this attempt is killed too
                self._report(self._verdict)

    def note_checkpoint(self) -> None:
        with self._lock:
            self._file.rotate()

    def close(self) -> None:
        with self._lock:
            self._file.close()
            if not self._verdict.is_final:
                self._conclude_from_suspects()

    def _suspects(self) -> list[StepDifference]:
        return sorted(each.suspect for each in self._comparisons.values() if each.suspect)

    def _conclude_from_suspects(self) -> None:
        if suspects := self._suspects():
            self._conclude("differs", suspects[0])
        else:
            self._conclude("verified" if self._steps else "unchecked")

    def _conclude(self, result: str, difference: StepDifference | None = None) -> None:
        if difference is not None and not self._is_warned:
            where = f" on rank {difference.rank}" if difference.rank else ""
            warn(
                f"this resume is not exact. Step {difference.step} also ran before the restart, "
                f"and this time{where} {difference.what}. {difference.advice} If the script or its "
                "settings were changed, that explains it too. `traincore check-resume -- COMMAND` "
                "names the variables that differ."
            )
        has_rounding = any(each.has_rounding for each in self._comparisons.values())
        self._verdict = Verdict(result, tuple(sorted(self._steps)), has_rounding, is_final=True)
        self._expected = {}
        self._report(self._verdict)
