"""A store for tests, so that they can resume with no store installed."""

import uuid
from dataclasses import replace
from pathlib import Path

from traincore._plugins.hookspecs import hookimpl
from traincore._state.trees import copy_tree
from traincore._types.checkpoints import Checkpoint, Snapshot
from traincore._types.errors import CheckpointError

_KEY_FILE = "key"
_saved: dict[str, Snapshot] = {}


class MemoryStore:
    """Each checkpoint is a real folder, which holds only the key to a snapshot in this process."""

    @hookimpl
    def save_checkpoint(self, folder: Path, snapshot: Snapshot) -> Checkpoint:
        snapshot.wait_for_history()
        state, internal = copy_tree((dict(snapshot.state), dict(snapshot.internal)))
        key = uuid.uuid4().hex
        _saved[key] = replace(
            snapshot, state=state, internal=internal, wait_for_history=lambda: None
        )
        path = folder / "memory" / f"{len(self.list_checkpoints(folder)):06}"
        path.mkdir(parents=True)
        (path / _KEY_FILE).write_text(key)
        return _describe(path)

    @hookimpl
    def list_checkpoints(self, folder: Path) -> list[Checkpoint]:
        return [_describe(path) for path in sorted(folder.glob("memory/*"))]

    @hookimpl
    def load_checkpoint(self, path: Path) -> Snapshot:
        return _find(path)


def _find(path: Path) -> Snapshot:
    if (snapshot := _saved.get((path / _KEY_FILE).read_text())) is None:
        raise CheckpointError(
            f"{path} was kept in the memory of another process. Train in a new folder, or add "
            "a real store such as 'checkpoint' to the plugins."
        )
    return snapshot


def _describe(path: Path) -> Checkpoint:
    saved = _find(path)
    return Checkpoint(path=path, step=saved.step, epoch=saved.epoch, metrics=saved.metrics)
