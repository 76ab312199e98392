"""Keeping a `ModelCheckpoint`'s files and paths as they would be in an unbroken run."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from traincore_lightning._compat import patch

_FOLDER = "<run>"
_LOGGER_VERSION = re.compile(r"version_\d+")


class CheckpointFiles:
    """Knows which `.ckpt` files in the run's folder are from before the present step.

    A killed attempt may have written others. Redone steps write over those, where Lightning would
    keep them and add `-v1` to the new names.
    """

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._folder = os.path.realpath(folder)
        self._callbacks = model_checkpoints(trainer)
        self._known = {
            self.portable(str(file))
            for callback in self._callbacks
            if self.portable(str(callback.dirpath)).startswith(_FOLDER)
            for file in Path(str(callback.dirpath)).rglob(f"*{callback.FILE_EXTENSION}")
        }

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(patch(callback, "file_exists", self._file_exists))
            yield

    def note_written(self, path: str | os.PathLike[str]) -> None:
        if (name := self.portable(os.fspath(path))).startswith(_FOLDER):
            self._known.add(name)

    def names(self) -> list[str]:
        return sorted(self._known)

    def restore(self, names: list[str], callback_states: Mapping[str, Any]) -> None:
        """Call before the callbacks load their states."""
        self._known = set(names)
        for callback in self._callbacks:
            if state := callback_states.get(callback.state_key):
                callback.current_score = state.get("current_score")
                # A logger takes a new `version_N` folder at each start. The files are in the first.
                folders = str(state.get("dirpath")), str(callback.dirpath)
                if len({_LOGGER_VERSION.sub("", folder) for folder in folders}) == 1:
                    callback.dirpath = folders[0]

    def portable(self, tree: Any) -> Any:
        """With paths that stay right if the run's folder is moved."""
        return _with_prefix(tree, self._folder, _FOLDER)

    def local(self, tree: Any) -> Any:
        return _with_prefix(tree, _FOLDER, self._folder)

    def _file_exists(self, original: Callable[..., bool], path: str, trainer: Trainer) -> bool:
        name = self.portable(os.fspath(path))
        return original(path, trainer) and (name in self._known or not name.startswith(_FOLDER))


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [it for it in trainer.checkpoint_callbacks if isinstance(it, ModelCheckpoint)]


def _with_prefix(tree: Any, old: str, new: str) -> Any:
    if type(tree) is dict:
        return {_with_prefix(k, old, new): _with_prefix(v, old, new) for k, v in tree.items()}
    if isinstance(tree, str) and (tree == old or tree.startswith(old + os.sep)):
        return new + tree.removeprefix(old)
    return tree
