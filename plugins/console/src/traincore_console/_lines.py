"""The text of the console's permanent lines: all its output but the progress bar."""

from collections.abc import Mapping

from tqdm import tqdm

import traincore
from traincore import Alert, Outcome, Record, ResumeChecked, SinkInfo, join_name
from traincore_console._metric_summary import MetricSummary
from traincore_console._text import indented, number, omitted, printable, table

_ALERT_LINES = 50


def opening(info: SinkInfo) -> list[str]:
    folder = printable(str(info.run_folder))
    if info.replaying:
        return [f"Replaying {folder}"]
    if (checkpoint := info.resumed_from) is None:
        return [f"Starting {folder}"]
    where = f"step {checkpoint.step}, epoch {checkpoint.epoch}"
    return [f"Resuming {folder} at {where}", f"  from {printable(str(checkpoint.path))}"]


def resume_check(event: ResumeChecked) -> list[str]:
    if event.result == "unchecked":
        return ["Resume unchecked: no step was run twice, so there was nothing to compare"]
    if event.result == "differs":
        return ["Resume differs from the run before the restart: the warning says how"]
    steps = f"step{'s' * (len(event.steps) > 1)} {', '.join(map(str, event.steps))}"
    rounding = ", apart from rounding in the weights" if event.has_rounding else ""
    return [f"Resume verified: {steps} ran as before the restart{rounding}"]


def result(record: Record, values: Mapping[str, float], *, by_step: bool) -> list[str]:
    pairs = (f"{_full_name(record, name)} {number(value)}" for name, value in values.items())
    return ["  ".join([_where(record, by_step), *pairs])]


def media(record: Record, name: str, max_lines: int, *, by_step: bool) -> list[str]:
    value: traincore.Text | traincore.Table = record.values[name]
    if isinstance(value, traincore.Text):
        body = indented(value.text, max_lines)
    else:
        body = [f"  {line}" for line in table(value.columns, value.rows[:max_lines])]
        body += omitted(len(value.rows) - max_lines, "row")
    return [f"{_where(record, by_step)}  {_full_name(record, name)}:", *body]


def alert(event: Alert, *, by_step: bool) -> list[str]:
    first, *rest = indented(event.text, _ALERT_LINES)
    return [f"{_where(event, by_step)}  ALERT: {first.lstrip()}", *rest]


def summary(
    outcome: Outcome, seconds: float, metrics: Mapping[str, MetricSummary], *, by_step: bool
) -> list[str]:
    reason = f": {printable(outcome.reason)}" if outcome.reason else ""
    took = tqdm.format_interval(seconds)
    lines = [f"{outcome.capitalize()} at step {outcome.step} after {took}{reason}"]
    if metrics:
        rows = [[name, *_summary_cells(metric, by_step)] for name, metric in metrics.items()]
        lines += [f"  {line}" for line in table(["metric", "last", "lowest", "highest"], rows)]
    if outcome.checkpoint:
        lines.append(f"Newest checkpoint: {printable(str(outcome.checkpoint.path))}")
    if outcome.best:
        lines.append(f"Best checkpoint: {printable(str(outcome.best.path))}")
    return lines


def _summary_cells(metric: MetricSummary, by_step: bool) -> list[str]:
    values = metric.last, metric.lowest.value, metric.highest.value
    places = metric.last_at, metric.lowest_at, metric.highest_at
    labels = (f"step {at.step}" if by_step else f"epoch {at.epoch}" for at in places)
    return [f"{number(value)} ({label})" for value, label in zip(values, labels, strict=True)]


def _where(position: Record | Alert, by_step: bool) -> str:
    return f"epoch {position.epoch}  " * (not by_step) + f"step {position.step}"


def _full_name(record: Record, name: str) -> str:
    return printable(join_name(record.phase, name))
