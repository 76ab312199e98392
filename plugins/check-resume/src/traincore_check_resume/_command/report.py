"""The words of the report."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from traincore_check_resume._command.comparison import TraceDifference, listed
from traincore_check_resume._command.start import Start, id_of
from traincore_check_resume._command.suspects import Suspect, Suspects
from traincore_check_resume._trace import Opened, Point

_SUSPECTS_SHOWN = 8
_OUTPUT_LINES_SHOWN = 30

# By the kind of variable. `{}` stands for the names.
_FIXES = {
    "counter": "Take {} from run.train(loader, enumerate=True), or use run.batch or run.step.",
    "target": "Hand the loader of {} to the run, with run.add_loader or run.train(zip(a, b)).",
    "stateful": "Add {} to the run's state.",
    "generator": "Add {} to the run's state, or draw from a global generator.",
    "iterator": "Make {} with run.add_loader(name, loader, cycle=True), or index by run.step.",
    "saved": "Add {} to its object's state_dict, or keep it in a dict in the run's state.",
    "object": "Add {} to the run's state.",
    "other": 'Keep {} in a dict that is in the run\'s state: state={{..., "carried": carried}}.',
}
_FIX_FOR_BATCH = (
    "Make the loader's batches depend only on the epoch and the global generators. Its workers' "
    "variables cannot be seen from here."
)
_FIX_FOR_GENERATOR = "Look for code that draws or seeds only once in each start, or by a counter."
_FIX_FOR_REST = "Look for what carries over between steps inside a library, a file or a process."


def not_exact(difference: TraceDifference, suspects: Suspects) -> str:
    start, point = suspects.start, difference.point
    lines = [
        f"Not exact: {_where(difference, suspects.reference)} is the first that differs.",
        f"The script was {how_it_resumed(start)}. Then {difference.what}.",
    ]
    # The ranks share their gradients, so the cause may lie on any of them.
    points = start.on_every_rank(point) if point else []
    by_rank = {each.rank: suspects.at(each, is_logged=difference.is_logged) for each in points}
    rank, found = next((it for it in by_rank.items() if it[1]), (0, []))
    inputs = list(dict.fromkeys(name for each in points for name in suspects.inputs_at(each)))
    lines += _variables(found, f" on rank {rank}" if len(points) > 1 else "") + _inputs(inputs)
    fallback = _FIX_FOR_BATCH if "batch" in inputs else _FIX_FOR_GENERATOR if inputs else None
    fixes = _fixes(found[:_SUSPECTS_SHOWN]) or [fallback or _FIX_FOR_REST]
    return "\n".join([*lines, "", *(f"Fix: {fix}" for fix in fixes)])


def unbroken_starts_differ(difference: TraceDifference, reference: Start) -> str:
    lines = [
        "Cannot check: two unbroken runs already differ, with no kill.",
        f"At {_where(difference, reference)}, {difference.what}.",
        "",
        "Fix: Seed every generator before the model and the data are made, as traincore.seed(0) "
        "does for the global ones. Let nothing that trains depend on the clock.",
    ]
    point = difference.point
    if point is not None and not point.is_on_cpu and _has_same_inputs(point, reference):
        lines[-1] = (
            "The batch and torch's generators are the same, so the likely cause is rounding by "
            "kernels that are not deterministic.\n"
            "Fix: For this check, call torch.use_deterministic_algorithms(True) and set "
            "CUBLAS_WORKSPACE_CONFIG=:4096:8, or train on the CPU. Also seed every generator."
        )
    return "\n".join(lines)


def failure(start: Start, timeout: float) -> str:
    """What follows "the script", with the end of its output."""
    what = f"failed with exit code {start.exit_code}"
    if start.has_hung:
        what = f"made no progress for {timeout:g} seconds, which --timeout sets"
    return f"{what}.{output_of(start)}"


def output_of(start: Start) -> str:
    lines = start.output_lines()
    # torchrun ends with a long report of its own, which would hide the worker's traceback.
    traceback = next((i for i, line in enumerate(lines) if "Traceback (most" in line), None)
    end = len(lines)
    if traceback is not None and any("ChildFailedError" in line for line in lines):
        later = (i for i in range(traceback, end) if "torch/distributed/elastic" in lines[i])
        end = next(later, end)
    shown = "".join(f"\n  | {line}" for line in lines[:end][-_OUTPUT_LINES_SHOWN:])
    return f" Its output ends:\n{shown}" if shown else " It printed nothing."


def how_it_resumed(start: Start) -> str:
    assert start.follows is not None
    opened: Opened | None = start.runs.get(start.follows.run)
    if opened is None:
        return f"killed {start.follows.place}, and started again"
    then = f"resumed from step {opened.step}" if opened.is_resumed else "had no checkpoint"
    return f"killed {start.follows.place}, and {then}"


def _has_same_inputs(point: Point, reference: Start) -> bool:
    if (expected := reference.points.get(id_of(point))) is None:
        return False
    same = (expected.generators.get(it) == point.generators.get(it) for it in ("torch", "CUDA"))
    return expected.batch == point.batch and all(same)


def _where(difference: TraceDifference, reference: Start) -> str:
    point, where = difference.point, f"step {difference.step}"
    if point is not None and point.kind != "step" and point.step == difference.step:
        what = {"epoch": f"the end of epoch {point.epoch}", "end": "the end of the run"}
        where = f"{what.get(point.kind, 'the evaluation')} ({where})"
    if len(reference.runs) > 1:
        where += f" of {reference.runs[difference.run].folder}"
    return where


def _variables(suspects: Sequence[Suspect], on_rank: str) -> list[str]:
    if not suspects:
        return ["", "None of the script's variables that can be seen differs there."]
    rows = [("variable", "unbroken", "resumed", "in")]
    for suspect in suspects[:_SUSPECTS_SHOWN]:
        variable = suspect.variable
        old, new = (it.text if it else "not set" for it in (suspect.expected, suspect.found))
        function = "" if variable.function == "<module>" else f", {variable.function}()"
        where = _relative(variable.file) + function
        rows.append((_name(suspect), old, "other contents" if new == old else new, where))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    hidden = len(suspects) - _SUSPECTS_SHOWN
    more = [f"  and {hidden} more"] if hidden > 0 else []
    return ["", f"These variables differ there{on_rank}, the most telling first:", *table, *more]


def _inputs(names: Sequence[str]) -> list[str]:
    parts = ["the batch" if it == "batch" else f"{it}'s global generator" for it in names]
    return [f"What also differs: {', '.join(parts)}."] if parts else []


def _fixes(suspects: Sequence[Suspect]) -> list[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for suspect in suspects:
        fix = _FIXES.get(suspect.holder_kind, _FIXES["other"])
        names[fix][f"`{suspect.holder}`"] = None
    return [fix.format(listed(list(each), 4)) for fix, each in names.items()]


def _name(suspect: Suspect) -> str:
    return suspect.variable.name + suspect.variable.path


def _relative(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
