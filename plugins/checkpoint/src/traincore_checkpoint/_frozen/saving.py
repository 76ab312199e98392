"""Taking the frozen tensors out of a checkpoint's files, on one rank."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import traincore
from traincore_checkpoint._directory import CheckpointDirectory
from traincore_checkpoint._frozen.digests import Digester, HostTensor
from traincore_checkpoint._frozen.links import has_hard_links
from traincore_checkpoint._frozen.script import ScriptState
from traincore_checkpoint._frozen.selection import FrozenSelection
from traincore_checkpoint._frozen.shared_files import (
    SharedFile,
    name_for,
    prefix_of,
    read_places,
)
from traincore_checkpoint._frozen.trees import SHARED_FEATURE, SKIPPED_FEATURE, FrozenTree
from traincore_checkpoint._manifest import FileChecksum
from traincore_checkpoint._non_finite import NonFiniteCounts, count_non_finite
from traincore_checkpoint._overlap import OverlappedCopy, Reader
from traincore_checkpoint._tensor_file import TensorFile

_MOVING = 2  # after changing at this many saves in a row, a tensor is no longer looked at


@dataclass(eq=False)
class _Candidate:
    """A tensor that looks frozen, at one save."""

    file: str
    name: str
    tensor: torch.Tensor
    parameter: tuple[str, torch.dtype] | None
    as_made: str | None
    """Its digest as the script made it, if it may be skipped."""
    digest: str = ""
    changes: int = 0
    """At how many saves in a row it has changed."""


@dataclass
class FrozenPart:
    """The tensors that were taken out of one checkpoint's files."""

    folder: str
    """The checkpoint's name."""
    trees: dict[str, FrozenTree] = field(default_factory=dict)
    taken: list[_Candidate] = field(default_factory=list)
    checks: list[Reader] = field(default_factory=list)
    """For `overlap` to run before the next write to each tensor that was taken for unchanged."""
    changed_late: list[tuple[_Candidate, HostTensor]] = field(default_factory=list)
    """Those that a check found changed, each with a copy."""


class FrozenSaver:
    """For each save, call `take_out` on the training thread, and `finish` on the writing one."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        script: ScriptState,
        rank: int,
        overlap: OverlappedCopy | None,
    ) -> None:
        self._directory = directory
        self._script = script
        self._rank = rank
        self._overlap = overlap
        self._digester = Digester()
        self._last_seen: dict[tuple[str, str], tuple[str, int]] = {}  # the digest, and `changes`
        self._non_finite: dict[str, tuple[int, int]] = {}  # by digest
        self._file_of: dict[str, SharedFile] = {}  # by digest
        self._can_link: bool | None = None
        self._has_saved = False
        self._part = FrozenPart("")

    def take_out(
        self,
        files: dict[str, TensorFile],
        entries: Mapping[str, str | None],
        state: Mapping[str, Any],
        folder: str,
    ) -> None:
        """Change `files` in place. `entries` has those to look at, each with its entry, if any.

        A new shared file is written at once from the live tensors, so that they are never staged.
        """
        self._find_shared_files()
        part = self._part = FrozenPart(folder)
        candidates = self._candidates(files, entries, state)
        self._digest(candidates, part)
        part.taken = [each for each in candidates if self._can_be_taken_out(each, part)]
        for name in entries:
            if taken := [each for each in part.taken if each.file == name]:
                files[name] = self._without(files[name], taken, part)
        if self._overlap is not None:
            self._overlap.start_reading(part.checks)

    def finish(
        self, counts: NonFiniteCounts, features: set[str]
    ) -> dict[str, Callable[[Path], FileChecksum]]:
        """Add what was taken out to `counts` and `features`. Returns the shared files' writers."""
        part, self._part = self._part, FrozenPart("")
        for each, copy in part.changed_late:
            each.digest, each.tensor = copy.digest(), copy.as_tensor()
            part.trees[each.file].skipped.pop(each.name, None)
            self._last_seen[each.file, each.name] = each.digest, 1
        self._share([each for each, _ in part.changed_late], part)
        for each in part.taken:
            if each.parameter is not None:
                counts.add_counted(each.parameter[0], *self._count_non_finite(each))
        self._non_finite = {t.digest: self._non_finite[t.digest] for t in part.taken if t.parameter}
        features.update(SHARED_FEATURE for tree in part.trees.values() if tree.shared)
        features.update(SKIPPED_FEATURE for tree in part.trees.values() if tree.skipped)
        live = {t.digest: t.tensor for t in part.taken if t.name in part.trees[t.file].shared}
        used = {self._file_of[digest].name: self._file_of[digest] for digest in live}
        writers = {}
        for name, file in used.items():
            tensors = {digest: live[digest] for digest in file.sizes if digest in live}
            writers[name] = partial(file.add_to, self._directory, tensors)
        self._keep_only_half_full(live)
        return dict(writers)

    def _candidates(
        self,
        files: Mapping[str, TensorFile],
        entries: Mapping[str, str | None],
        state: Mapping[str, Any],
    ) -> list[_Candidate]:
        selection, candidates = FrozenSelection(state), []
        for file, entry in entries.items():
            as_made, parameters = self._script.digests.get(entry or "", {}), files[file].parameters
            candidates += [
                _Candidate(file, name, tensor, parameters.get(name), as_made.get(name))
                for name, tensor in files[file].tensors.items()
                if selection.looks_frozen(entry, tensor)
            ]
        # One that is trained for a while and then frozen gets a fresh start.
        keys = {(each.file, each.name) for each in candidates}
        self._last_seen = {key: seen for key, seen in self._last_seen.items() if key in keys}
        moving = {key for key, (_, changes) in self._last_seen.items() if changes >= _MOVING}
        return [each for each in candidates if (each.file, each.name) not in moving]

    def _digest(self, candidates: list[_Candidate], part: FrozenPart) -> None:
        now = [each for each in candidates if not self._check_later(each, part)]
        digests = self._digester.digests([each.tensor for each in now])
        for each, digest in zip(now, digests, strict=True):
            key = each.file, each.name
            before, changes = self._last_seen.get(key, (each.as_made or digest, 0))
            each.digest, each.changes = digest, 0 if digest == before else changes + 1
            self._last_seen[key] = digest, each.changes

    def _check_later(self, each: _Candidate, part: FrozenPart) -> bool:
        """With `overlap`, take a tensor for unchanged now, and check that before its next write."""
        digest, changes = self._last_seen.get((each.file, each.name), ("", 0))
        is_stored = digest in self._file_of or digest == each.as_made
        is_counted = each.parameter is None or digest in self._non_finite
        if self._overlap is None or changes or not (is_stored and is_counted):
            return False
        if not (each.tensor.is_contiguous() and self._overlap.can_read_later(each.tensor)):
            return False
        host = HostTensor.of(each.tensor)

        def check() -> None:
            if host.digest() != digest:
                part.changed_late.append((each, host.copy()))

        each.digest = digest
        part.checks.append((each.tensor, check))
        return True

    def _can_be_taken_out(self, each: _Candidate, part: FrozenPart) -> bool:
        if each.digest == each.as_made or each.digest in self._file_of:
            return True
        return not each.changes and self._has_hard_links(part.folder)

    def _without(self, file: TensorFile, taken: list[_Candidate], part: FrozenPart) -> TensorFile:
        skipped = {each.name: each.digest for each in taken if each.digest == each.as_made}
        tree = part.trees[taken[0].file] = FrozenTree({}, skipped, file.tree)
        self._share([each for each in taken if each.name not in skipped], part)
        for each in taken:
            if each.parameter is not None:
                self._count_non_finite(each)  # now, while it is sure to have its digest
        names = {each.name for each in taken}
        rest = {name: tensor for name, tensor in file.tensors.items() if name not in names}
        return replace(file, tree=tree.wrapped(), tensors=rest)

    def _share(self, candidates: list[_Candidate], part: FrozenPart) -> None:
        for each in candidates:
            part.trees[each.file].shared[each.name] = each.digest
        if new := {t.digest: t.tensor for t in candidates if t.digest not in self._file_of}:
            with self._directory.partial(part.folder) as folder:
                file = SharedFile.write(new, folder / name_for(self._rank, new))
            self._file_of |= dict.fromkeys(new, file)

    def _count_non_finite(self, each: _Candidate) -> tuple[int, int]:
        if each.parameter is not None and each.digest not in self._non_finite:
            data = HostTensor.of(each.tensor).data
            self._non_finite[each.digest] = count_non_finite(each.parameter[1], data)
        return self._non_finite[each.digest]

    def _find_shared_files(self) -> None:
        """Find a link to each known file, and at first the files that earlier attempts wrote."""
        if not self._has_saved:
            self._has_saved = True
            self._file_of = self._files_of_earlier_attempts()
        for file in {id(each): each for each in self._file_of.values()}.values():
            file.source = self._directory.newest_file(file.name)
        self._file_of = {d: f for d, f in self._file_of.items() if f.source and d in f.sizes}

    def _files_of_earlier_attempts(self) -> dict[str, SharedFile]:
        for manifest in reversed(self._directory.manifests()):
            folder, prefix = self._directory.path / manifest.name, prefix_of(self._rank)
            if names := [name for name in manifest.files if name.startswith(prefix)]:
                found: dict[str, SharedFile] = {}
                for name in names:
                    sizes = {d: place["size"] for d, place in read_places(folder / name).items()}
                    found |= dict.fromkeys(sizes, SharedFile(name, manifest.files[name], sizes))
                return found
        return {}

    def _keep_only_half_full(self, live: Mapping[str, torch.Tensor]) -> None:
        """What is left of a file whose tensors have mostly changed is written anew next time."""
        used: Counter[str] = Counter()
        for digest, tensor in live.items():
            used[self._file_of[digest].name] += tensor.nbytes
        self._file_of = {
            digest: file
            for digest, file in self._file_of.items()
            if 2 * used[file.name] > file.nbytes
        }

    def _has_hard_links(self, folder: str) -> bool:
        if self._can_link is None:
            with self._directory.partial(folder) as partial_folder:
                self._can_link = has_hard_links(partial_folder, self._rank)
            if not self._can_link and not self._rank:
                traincore.warn(
                    f"{self._directory.path} is on a filesystem with no hard links, so each "
                    "checkpoint has its own copy of the frozen tensors that it cannot skip."
                )
        return self._can_link
