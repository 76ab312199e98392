"""Alerts that wait to be posted: any number of them fit in one message."""

import re
from dataclasses import dataclass

import traincore

_MAX_LINES = 20
_MAX_TEXT = 3000
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")


@dataclass
class _Line:
    text: str
    step: int
    alike: int = 0


class Alerts:
    """Each alert has its own line until there are too many. Then those that differ only in their
    numbers share one, so that a rare alert survives a flood. After that, the middle is left out.
    """

    def __init__(self) -> None:
        self.count = 0
        self._lines: list[_Line] = []
        self._left_out = 0

    def add(self, alert: traincore.Alert) -> None:
        self.count += 1
        self._lines.append(_Line(traincore.redact(alert.text)[:_MAX_TEXT], alert.step))
        if len(self._lines) > _MAX_LINES:
            self._merge_alike()
        if len(self._lines) > _MAX_LINES:
            self._left_out += 1 + self._lines.pop(_MAX_LINES // 2).alike

    def lines(self) -> list[str]:
        lines = [
            f"Step {line.step}{f' (and {line.alike} like it)' if line.alike else ''}: {line.text}"
            for line in self._lines
        ]
        if self._left_out:
            lines.insert(_MAX_LINES // 2, f"… and {self._left_out} more")
        return lines

    def _merge_alike(self) -> None:
        latest: dict[str, _Line] = {}
        for line in self._lines:
            shape = _NUMBER.sub("0", line.text)
            if earlier := latest.get(shape):
                line.alike += 1 + earlier.alike
            latest[shape] = line
        self._lines = list(latest.values())
