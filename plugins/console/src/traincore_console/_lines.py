"""The wording of the lines that stay on the screen."""

from collections.abc import Mapping

from tqdm import tqdm

import traincore
from traincore import Alert, Outcome, Record, SinkInfo
from traincore_console._metrics import Extremes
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


def result(record: Record, values: Mapping[str, float]) -> list[str]:
    pairs = (f"{_full_name(record, name)} {number(value)}" for name, value in values.items())
    return ["  ".join([_where(record), *pairs])]


def media(record: Record, name: str, max_lines: int) -> list[str]:
    value: traincore.Text | traincore.Table = record.values[name]
    if isinstance(value, traincore.Text):
        body = indented(value.text, max_lines)
    else:
        body = [f"  {line}" for line in table(value.columns, value.rows[:max_lines])]
        body += omitted(len(value.rows) - max_lines, "row")
    return [f"{_where(record)}  {_full_name(record, name)}:", *body]


def alert(event: Alert) -> list[str]:
    first, *rest = indented(event.text, _ALERT_LINES)
    return [f"{_where(event)}  ALERT: {first.lstrip()}", *rest]


def summary(outcome: Outcome, seconds: float, metrics: Mapping[str, Extremes]) -> list[str]:
    reason = f": {printable(outcome.reason)}" if outcome.reason else ""
    took = tqdm.format_interval(seconds)
    lines = [f"{outcome.capitalize()} at step {outcome.step} after {took}{reason}"]
    if metrics:
        rows = [
            [name, *(f"{number(p.value)} (epoch {p.epoch})" for p in (m.last, m.lowest, m.highest))]
            for name, m in metrics.items()
        ]
        lines += [f"  {line}" for line in table(["metric", "last", "lowest", "highest"], rows)]
    if outcome.checkpoint:
        lines.append(f"Newest checkpoint: {printable(str(outcome.checkpoint.path))}")
    return lines


def _where(position: Record | Alert) -> str:
    return f"epoch {position.epoch}  step {position.step}"


def _full_name(record: Record, name: str) -> str:
    return printable(f"{record.phase}/{name}")
