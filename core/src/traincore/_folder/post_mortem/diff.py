"""The uncommitted changes to the tracked files of the script's repository."""

import re
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

from traincore._folder.post_mortem.code_secrets import hide_secrets

MOST_PER_FILE = 64 * 1024
MOST_IN_ALL = 256 * 1024
_MOST_READ = 16 * 2**20
# Unlike `git diff`, this runs no converter that could decrypt a file, and never locks the index.
# It names a file that is over the threshold, and shows none of it.
_COMMAND = ("git", "-c", "core.bigFileThreshold=4m", "diff-index", "--patch", "HEAD")
_START = "diff --git "
_FILE_OF_SECRETS = re.compile(
    r"(?:/\.env(?:\.[\w.-]+|rc)?|/[._](?:netrc|pgpass|pypirc|npmrc|git-credentials)|/id_[a-z\d]+"
    r"|\.(?:env|pem|key)|(?:secret|credential|password|token|[/_-]key)s?(?:\.(?!py\b)\w+)?)\"?$",
    re.IGNORECASE,
)


class UncommittedDiff:
    """Passes the diff, if there is one, to `keep` on a thread of its own."""

    def __init__(self, folder: Path | None, keep: Callable[[str], None]) -> None:
        # Started on this thread, or a loader's worker could fork just then and hold its pipe open.
        self._git = subprocess.Popen(
            _COMMAND,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,  # a buffer has a lock, which a forked worker would find held
        )
        self._thread = threading.Thread(
            target=self._read, args=(keep,), name="traincore-diff", daemon=True
        )
        self._thread.start()

    def finish(self, timeout: float) -> None:
        self._thread.join(timeout)
        self._git.kill()

    def _read(self, keep: Callable[[str], None]) -> None:
        data = bytearray()
        with self._git as git:
            assert git.stdout is not None
            while len(data) < _MOST_READ and (more := git.stdout.read(2**20)):
                data += more
            if is_cut := len(data) >= _MOST_READ:
                git.kill()
        if data and (is_cut or git.returncode == 0):
            keep(_bounded(data.decode(errors="surrogateescape"), is_cut))


def _bounded(diff: str, is_cut: bool) -> str:
    """Whole files' changes, after notes on the others, where `git apply` passes over them."""
    notes, kept, room = [], [], MOST_IN_ALL
    parts = f"\n{diff}".removesuffix("\n").split(f"\n{_START}")[1:]
    for part in parts[:-1] if is_cut else parts:
        paths, size = part.partition("\n")[0], len(part.encode(errors="surrogateescape"))
        if room < 0:
            is_cut = True
            break
        if size > min(room, MOST_PER_FILE) or _FILE_OF_SECRETS.search(paths):
            reason = "may hold secrets" if _FILE_OF_SECRETS.search(paths) else "is too long"
            notes.append(text := f"# Left out, since it {reason}: {paths}\n")
        else:
            header, mark, hunks = part.partition("\n@@")
            hunks = hide_secrets(hunks, is_python=paths.endswith(".py"))
            kept.append(text := f"{_START}{header}{mark}{hunks}\n")
        room -= len(text.encode(errors="surrogateescape"))
    return "".join([*notes, "# More files were changed than fit here.\n" * is_cut, *kept])
