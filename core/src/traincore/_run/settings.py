"""What a `Run` was asked for, once it has been checked."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from traincore._plugins.manager import Plugin


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    hparams: dict[str, Any]
    plugins: list[Plugin]
    resume: str | PathLike[str]
    max_steps: int | None
    grace: float
    close_timeout: float
    rank_timeout: float
    strict: bool

    @property
    def store(self) -> Plugin | None:
        return next((plugin for plugin in self.plugins if plugin.is_in("store")), None)
