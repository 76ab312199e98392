"""Listing and rotating many checkpoints without reading, or holding, their bulky manifests.

A run may log thousands of names and keep thousands of checkpoints. A bulky manifest therefore
starts with a summary of itself on one line, and only that is read.
"""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from traincore import DamagedCheckpointError
from traincore_checkpoint._manifest import (
    MANIFEST_FILE,
    MAX_SIZE,
    SUMMARY_PREFIX,
    Manifest,
    parse_manifest,
)
from traincore_checkpoint._reading import read_manifest


def read_summary(checkpoint: Path, size: int, monitors: Set[str]) -> Manifest | None:
    """None if the whole manifest must be read, as for a score that the summary has left out."""
    with suppress(OSError, DamagedCheckpointError), (checkpoint / MANIFEST_FILE).open("rb") as file:
        if size <= MAX_SIZE and file.read(len(SUMMARY_PREFIX)) == SUMMARY_PREFIX:
            summary = parse_manifest(file.readline().removesuffix(b",\n"), checkpoint)
            if summary.name == checkpoint.name and summary.has_scores_for(monitors):
                return replace(summary, stored_size=size)
    return None


class StoredMetrics(Mapping[str, float]):
    """A checkpoint's metrics, read from its manifest when they are first used."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<the metrics of {self._checkpoint}>"

    @cached_property
    def _values(self) -> Mapping[str, float]:
        return read_manifest(self._checkpoint).metrics
