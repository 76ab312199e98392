"""What a run's environment and panes are called on the server."""

import hashlib
import re

import traincore

# Visdom uses the name in a path, a URL and a file's name, and escapes it in none of them.
ENV_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def env_for(run_name: str) -> str:
    """The run's name if it is a valid environment name, or else a cleaned one with a hash."""
    if ENV_NAME.fullmatch(run_name):
        return run_name
    plain = "-".join(re.findall(r"\w[\w.]*", run_name, re.ASCII))
    return f"{plain[:80] or 'run'}-{_digest(run_name)[:6]}"


class PaneIds:
    """Makes pane ids that name their run, so that several runs can share an environment."""

    def __init__(self, info: traincore.SinkInfo) -> None:
        self._run, self._folder = info.run_id, _digest(str(info.run_folder.resolve()))

    def of(self, kind: str, name: str = "") -> str:
        return f"traincore-{self._run}-{self._folder}-{kind}-{_digest(name)}"

    def is_replaced(self, pane_id: str) -> bool:
        """Whether this attempt supersedes the pane, because this run or one in its folder drew it.

        This run's own media panes are kept, because the history cannot recreate them.
        """
        match pane_id.split("-"):
            case ["traincore", self._run, self._folder, kind, _]:
                return kind != "media"
            case ["traincore", run, folder, _, _]:
                return run == self._run or folder == self._folder
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
