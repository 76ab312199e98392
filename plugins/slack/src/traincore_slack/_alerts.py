"""Batching the alerts that wait to be posted, so that any number of them fit in one message."""

import re
from dataclasses import dataclass

import traincore

_MAX_LINES = 20
_MAX_TEXT = 3000
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")


@dataclass
class _AlertLine:
    """One alert, and the number of similar ones that were merged into it."""

    text: str
    step: int
    similar: int = 0

    def __str__(self) -> str:
        others = f" (and {self.similar} like it)" if self.similar else ""
        return f"Step {self.step}{others}: {self.text}"


class AlertBatch:
    """The alerts for the next post, in a bounded number of lines.

    Each alert has its own line until there are too many. Then alerts that differ only in their
    numbers share a line, so that a rare one is still shown. After that, middle lines are dropped.
    """

    def __init__(self) -> None:
        self.count = 0
        self._lines: list[_AlertLine] = []
        self._left_out = 0

    def add(self, alert: traincore.Alert) -> None:
        self.count += 1
        self._lines.append(_AlertLine(traincore.redact(alert.text)[:_MAX_TEXT], alert.step))
        if len(self._lines) > _MAX_LINES:
            self._merge_similar()
        if len(self._lines) > _MAX_LINES:
            self._left_out += 1 + self._lines.pop(_MAX_LINES // 2).similar

    def lines(self) -> list[str]:
        lines = list(map(str, self._lines))
        if self._left_out:
            lines.insert(_MAX_LINES // 2, f"… and {self._left_out} more")
        return lines

    def _merge_similar(self) -> None:
        latest: dict[str, _AlertLine] = {}
        for line in self._lines:
            pattern = _NUMBER.sub("0", line.text)
            if earlier := latest.get(pattern):
                line.similar += 1 + earlier.similar
            latest[pattern] = line
        self._lines = list(latest.values())
