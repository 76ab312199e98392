"""What the runs in one of the script's processes share."""

import atexit
import os
import signal
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NoReturn

import psutil  # type: ignore[import-untyped, unused-ignore]

from traincore import redact
from traincore_check_resume._plan import Plan
from traincore_check_resume._script.checksums import checksum
from traincore_check_resume._script.isolation import FolderGuard
from traincore_check_resume._trace import Message, Note, Redacted, append, output_lines


class ScriptProcess:
    """Follows one plan, and gives each real folder a scratch folder."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first_steps = dict(plan.first_steps)
        self.openings = Counter[str]()
        self._scratch_folders: dict[Path, Path] = {}
        self._guard = FolderGuard(Path(plan.trace).parent)
        atexit.register(self._report_secrets)

    def send(self, message: Message) -> None:
        append(self.plan.trace, message)

    def note(self, text: str) -> None:
        self.send(Note(text=redact(text)))

    def scratch_folder(self, real: Path) -> Path:
        """The same in every start, even if the script names another folder each time."""
        if real not in self._scratch_folders:
            name = f"{real.name[:40]}-{checksum(str(real))[:8]}"
            earlier, index = list(self.plan.first_steps), len(self._scratch_folders)
            if name not in earlier and index < len(earlier):
                name = earlier[index]
                self.note(
                    "The script names another folder in each start. A real restart resumes only "
                    "if it is given the same one."
                )
            self._scratch_folders[real] = Path(self.plan.folders, name)
            self._guard.folders.add(real)
        return self._scratch_folders[real]

    def redirected(self, path: Path) -> Path:
        """A path in the real folder of an earlier run becomes that in its scratch folder."""
        for real, scratch in self._scratch_folders.items():
            if path.is_relative_to(real):
                return scratch / path.relative_to(real)
        return path

    def wait_for_kill(self) -> NoReturn:
        """The command kills this process. If the command itself was killed, the process does."""
        while psutil.pid_exists(self.plan.command_pid):
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError

    def _report_secrets(self) -> None:
        lines = enumerate(output_lines(Path(self.plan.output)))
        if changed := [(index, text) for index, line in lines if (text := redact(line)) != line]:
            self.send(Redacted(lines=changed))


@cache
def process_for(plan: Path) -> ScriptProcess:
    return ScriptProcess(Plan.read(plan))
