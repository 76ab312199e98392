"""Reads back the files that the W&B client writes offline, one for each attempt.

attempts = read_offline(run_folder)
curve(attempts, "train/loss")
"""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class WandbRun:
    """What W&B was told of a run."""

    id: str = ""
    project: str = ""
    entity: str = ""
    name: str = ""
    group: str = ""
    notes: str = ""
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    """Each has `name`, `type`, `aliases`, `metadata`, and `files`: bytes by name."""
    exit_code: int | None = None
    preempted: bool = False
    axes: dict = field(default_factory=dict)
    """Offline only: the step axis of each pattern of keys."""
    files: Path | None = None
    """Offline only: the folder that a media value's `path` is relative to."""

    def curve(self, key):
        """Each (step, value) of a key, in the order of arrival."""
        return [(row["global_step"], row[key]) for row in self.rows if key in row]


def curve(attempts, key):
    return [point for attempt in attempts for point in attempt.curve(key)]


def read_offline(run_folder):
    """One `WandbRun` for each file, oldest first. A killed attempt's may hold nothing."""
    files = (Path(run_folder) / "wandb").glob("offline-run-*/*.wandb")
    return [read_file(file) for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]


def read_file(path):
    from wandb.proto.wandb_internal_pb2 import Record

    run = WandbRun(id=path.stem.removeprefix("run-"), files=path.parent / "files")
    for data in _payloads(path.read_bytes()):
        record = Record.FromString(data)
        match record.WhichOneof("record_type"):
            case "run":
                it = record.run
                run.id, run.project, run.entity = it.run_id, it.project, it.entity
                run.name, run.group, run.notes = it.display_name, it.run_group, it.notes
                run.tags, run.config = list(it.tags), _items(it.config.update)
            case "config":
                run.config |= _items(record.config.update)
            case "history":
                run.rows.append(_items(record.history.item))
            case "summary":
                run.summary |= _items(record.summary.update)
            case "metric" if record.metric.step_metric:
                run.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
            case "artifact":
                run.artifacts.append(_artifact(record.artifact))
            case "preempting":
                run.preempted = True
            case "exit":
                run.exit_code = record.exit.exit_code
    run.config.pop("_wandb", None)
    return run


def _payloads(data):
    position, pending = 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) in range(1, 7):
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        position += 7 + size
        if position > len(data):
            return
        pending += data[position - size : position]
        if kind in (1, 4):
            yield pending
            pending = b""


def _items(items):
    values = {}
    for item in items:
        *outer, name = item.nested_key or [item.key]
        within = values
        for part in outer:
            within = within.setdefault(part, {})
        within[name] = json.loads(item.value_json)
    return values


def _artifact(record):
    return {
        "name": record.name,
        "type": record.type,
        "aliases": list(record.aliases),
        "metadata": json.loads(record.metadata or "{}"),
        "files": {
            entry.path: Path(entry.local_path).read_bytes()
            for entry in record.manifest.contents
            if entry.local_path
        },
    }
