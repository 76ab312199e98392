"""Deciding whether a checkpoint's parameters are finite, and warning when they are not.

NaN is never sound. An infinity may be, as in a mask that is stored as a parameter: the infinities
that an entry has in its first checkpoint are taken to be meant, and only more than that count.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors
import torch

from traincore import DamagedCheckpointError
from traincore_checkpoint._encoding import entry_label
from traincore_checkpoint._manifest import Manifest
from traincore_checkpoint._non_finite import NonFiniteCounts
from traincore_checkpoint._reading import OpenCheckpoint
from traincore_checkpoint._shards import SHARD_PREFIX
from traincore_checkpoint._tensor_file import TREE_KEY, bytes_of

ParameterTest = Callable[[str, str], bool]
"""Whether a tensor is a parameter, given its entry and its name in a file or its shard key."""


def with_verdict(
    manifest: Manifest, counts: NonFiniteCounts, earlier: Sequence[Manifest]
) -> Manifest:
    """The manifest with `finite` and `allowed_infinities` filled in."""
    allowed = dict(counts.infinities)
    for each in earlier:
        allowed |= each.allowed_infinities
    has_more = any(count > allowed[entry] for entry, count in counts.infinities.items())
    finite = not has_more and not counts.nans.total()
    return replace(manifest, finite=finite, allowed_infinities=allowed)


def scan_unchecked(
    folder: Path,
    oldest_first: Sequence[Manifest],
    is_parameter: ParameterTest = lambda entry, name: True,
) -> list[Manifest]:
    """Give a verdict, in memory, to the checkpoints that a release without this check wrote.

    It reads the oldest of them for its infinities, and then the newest ones until one is finite.
    Their files do not say which tensors are parameters, so by default all tensors count.
    """
    manifests = list(oldest_first)
    oldest: list[Manifest] = []
    for index in reversed(range(len(manifests))):
        if manifests[index].finite is None:
            with suppress(DamagedCheckpointError):  # it stays unchecked
                counts = _count_in_files(folder, manifests[index], is_parameter)
                if counts.infinities.total() and not oldest:
                    first = _count_in_files(folder, manifests[0], is_parameter)
                    oldest = [with_verdict(manifests[0], first, ())]
                manifests[index] = with_verdict(manifests[index], counts, oldest)
        if manifests[index].finite:
            break
    return manifests


def describe_divergence(folder: Path, kept: Sequence[Manifest]) -> str:
    """The warning for a run whose newest checkpoint is not finite."""
    problem = f"the parameters hold NaN or infinite values at step {kept[-1].step}."
    if finite := [each for each in kept if each.finite]:
        return (
            f"{problem} The newest checkpoint with finite parameters, of step {finite[-1].step}, "
            "is kept until there is a newer one. To go back to it, fix the cause and start a run "
            f"in a new folder with resume={str(folder / finite[-1].name)!r}."
        )
    return f"{problem} No checkpoint in {folder} is known to have finite parameters."


def _count_in_files(
    folder: Path, manifest: Manifest, is_parameter: ParameterTest
) -> NonFiniteCounts:
    counts = NonFiniteCounts()
    with OpenCheckpoint(folder / manifest.name) as checkpoint:
        checkpoint.verify(manifest.files)
        for entry, name, tensor in _tensors_in(checkpoint, manifest.state):
            if is_parameter(entry, name):
                counts.scan(entry, tensor.dtype, bytes_of(tensor))
    return counts


def _tensors_in(
    checkpoint: OpenCheckpoint, state: Mapping[str, str]
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each stored tensor of the user's state, with its entry and its name or shard key."""
    for entry, file_name in state.items():
        with safetensors.safe_open(checkpoint.readable_path(file_name), "pt") as file:
            yield from ((entry, name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    for file_name in checkpoint.manifest.files:
        if file_name.startswith(SHARD_PREFIX):
            with safetensors.safe_open(checkpoint.readable_path(file_name), "pt") as file:
                for name, (key, _) in json.loads(file.metadata()[TREE_KEY]).items():
                    owners = (entry for entry in state if key.startswith(entry_label(entry)))
                    yield from ((entry, key, file.get_tensor(name)) for entry in owners)
