"""Starting the script with the plugin turned on, and following it until it ends or is killed."""

import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from traincore_check_resume._command.process_tree import ProcessTree
from traincore_check_resume._command.start import Start
from traincore_check_resume._command.verdict import UncheckedError
from traincore_check_resume._plan import PLUGIN, STORE, Kill, Limits, Plan
from traincore_check_resume._trace import Message, Point, ReadyForKill, StepReached, TraceReader


@dataclass(kw_only=True)
class Launcher:
    """Shows a line for each start on stderr. On a terminal, the line follows the steps."""

    command: Sequence[str]
    scratch: Path
    limits: Limits
    kept_plugins: list[str]
    timeout: float

    def __post_init__(self) -> None:
        self.first_steps: dict[str, int] = {}
        self._count = 0

    def start(
        self, title: str, folders: str, *, follows: Kill | None = None, kill: Kill | None = None
    ) -> Start:
        self._count += 1
        plan_file, trace, output = (
            self.scratch / f"start-{self._count}.{suffix}" for suffix in ("json", "trace", "log")
        )
        trace.touch()
        Plan(
            command_pid=os.getpid(),
            folders=str(self.scratch / folders),
            trace=str(trace),
            output=str(output),
            limits=self.limits,
            kept_plugins=self.kept_plugins,
            first_steps=self.first_steps,
            kill=kill,
        ).write(plan_file)
        try:
            processes = ProcessTree(self.command, _environment(plan_file), output)
        except OSError as error:
            raise UncheckedError(
                f"Cannot start {self.command[0]}: {error.strerror}. Give the whole command, as in "
                "`traincore check-resume -- python train.py`."
            ) from None
        start = Start(folders=self.scratch / folders, output=output, follows=follows, kill=kill)
        with processes:
            line = f"Start {self._count}: {title}"
            click.echo(line, err=True, nl=not sys.stderr.isatty())
            try:
                self._follow(start, processes, TraceReader(trace), line)
            finally:
                _redraw(f"{line}\n")
        return start

    def _follow(self, start: Start, processes: ProcessTree, trace: TraceReader, line: str) -> None:
        heard_at = time.monotonic()
        while start.exit_code is None and not start.was_killed and not start.has_hung:
            time.sleep(0.02)
            start.exit_code = processes.poll()
            if messages := trace.read_new():
                heard_at = time.monotonic()
                start.messages += messages
                start.was_killed = any(isinstance(each, ReadyForKill) for each in messages)
                if progress := _progress(messages[-1]):
                    _redraw(f"{line} ({progress})")
            start.has_hung = start.exit_code is None and time.monotonic() > heard_at + self.timeout


def _environment(plan_file: Path) -> dict[str, str]:
    def others(variable: str) -> list[str]:
        names = re.findall(r"[^,\s]+", os.environ.get(variable, ""))
        return [name for name in names if name != PLUGIN]

    return os.environ | {
        "TRAINCORE_PLUGINS": ",".join([*others("TRAINCORE_PLUGINS"), PLUGIN, STORE]),
        "TRAINCORE_DISABLE": ",".join(others("TRAINCORE_DISABLE")),
        "TRAINCORE_CHECK_RESUME__PLAN": str(plan_file),
        "PYTHONUNBUFFERED": "1",  # or a script that hangs would show none of its output
    }


def _progress(message: Message) -> str | None:
    if isinstance(message, StepReached):
        return message.text
    return f"step {message.step}" if isinstance(message, Point) else None


def _redraw(text: str) -> None:
    if sys.stderr.isatty():
        # Wrapping is off meanwhile, because a carriage return goes back only one row.
        click.echo(f"\r\x1b[?7l\x1b[K{text}\x1b[?7h", err=True, nl=False)
