"""What a run's rewinds, and the fork that made it, mean for its next start."""

from typing import Any

from traincore._folder.run_file import RunInfo


def skips_of(run: RunInfo) -> dict[int, int]:
    """How many batches the run drops after a step, by step.

    A rewind cancels the skips from its own step on, and a restart cancels them all.
    """
    restart = max((each["number"] for each in run.attempts if each.get("restarted")), default=0)
    skips = {run.parent["step"]: run.parent["skip_batches"]} if run.parent and not restart else {}
    for rewind in run.rewinds:
        if rewind["number"] > restart:
            skips = {step: count for step, count in skips.items() if step < rewind["step"]}
            skips[rewind["step"]] = rewind["skip_batches"]
    return {step: count for step, count in skips.items() if count}


def gone_back_since(run: RunInfo, attempt: int) -> dict[str, Any] | None:
    """The last rewind, or else the fork, if it came after this attempt."""
    if run.rewinds and run.rewinds[-1]["number"] > attempt:
        return run.rewinds[-1]
    return run.parent if run.parent and attempt <= run.parent["attempt"] else None


def plugins_of(run: RunInfo) -> list[str]:
    """Those of the last attempt, or for a new fork those of its parent."""
    return list((run.attempts[-1] if run.attempts else run.parent or {}).get("plugins", ()))
