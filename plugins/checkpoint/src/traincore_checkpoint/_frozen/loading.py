"""Putting a checkpoint's shared and skipped tensors back as it is read."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

import traincore
from traincore import DamagedCheckpointError, StateError
from traincore_checkpoint._decoding import Decoder
from traincore_checkpoint._encoding import Encoder, entry_label
from traincore_checkpoint._frozen.digests import Digester, HostTensor
from traincore_checkpoint._frozen.script import ScriptState
from traincore_checkpoint._frozen.shared_files import prefix_of, read_places
from traincore_checkpoint._frozen.trees import FrozenTree, Keys, leaves, names_in
from traincore_checkpoint._mapped_files import MappedFiles
from traincore_checkpoint._reading import OpenCheckpoint
from traincore_checkpoint._tensor_file import DTYPE_NAMES

ReadTensor = Callable[[str], torch.Tensor]

_SKIPPED = "__metadata__"  # the one name that no stored tensor has
_CLONED = 256 << 10  # bytes
_KEYS_SHOWN = 20
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@dataclass(frozen=True)
class _SkippedEntry:
    """What it takes to put the script's tensors into an entry that was read without them."""

    nodes: dict[Keys, Any]
    digests: Mapping[str, str]
    read_tensor: ReadTensor


class FrozenReader:
    """Opens the files of one checkpoint. It verifies a shared file when that is first needed."""

    def __init__(
        self, checkpoint: OpenCheckpoint, files: MappedFiles, script: ScriptState | None
    ) -> None:
        self._checkpoint = checkpoint
        self._files = files
        self._script = script
        self._skipped: dict[str, _SkippedEntry] = {}
        self._homes: dict[int, dict[str, str]] = {}  # for each rank, the file of each digest
        self._opened: dict[str, ReadTensor | None] = {}  # None for a damaged file
        self._damage: dict[int, DamagedCheckpointError] = {}  # by rank
        self._recovered: dict[str, torch.Tensor] = {}
        self._given: set[str] = set()
        self._has_warned = self._is_closed = False

    @property
    def skipped(self) -> dict[str, Mapping[str, str]]:
        return {entry: each.digests for entry, each in self._skipped.items()}

    def open(self, name: str, entry: str | None = None, rank: int = 0) -> tuple[Any, ReadTensor]:
        """A file's tree, and a function that gives the tensor of a name. `rank` wrote the file."""
        stored, read_own = self._files.open(self._checkpoint.readable_path(name))
        shared, skipped, tree = FrozenTree.unwrap(stored)
        if not shared and not skipped:
            return tree, read_own
        self._prepare(set(shared.values()), rank)

        def read_tensor(key: str) -> torch.Tensor:
            if key == _SKIPPED:
                return torch.empty(0, device="meta")
            return self._shared_tensor(shared[key], rank) if key in shared else read_own(key)

        if skipped and entry is not None:
            nodes = {}
            for keys, node in leaves(tree):
                if not skipped.keys().isdisjoint(names_in(node)):
                    nodes[keys], node[:] = node[:], ["tensor", _SKIPPED, {}]
            self._skipped[entry] = _SkippedEntry(nodes, skipped, read_tensor)
        return tree, read_tensor

    def complete(self, entry: str, saved: Any, capture: Callable[[], Any]) -> Any:
        """`saved` with the script's own tensors in place of those that were skipped."""
        if (skipped := self._skipped.get(entry)) is None:
            return saved
        self._is_closed = True  # the checkpoint's files are, by now
        nodes = {keys: node for keys, node in skipped.nodes.items() if _is_skipped(saved, keys)}
        built = Encoder(allow_lazy=True).encode_entry(entry, capture()).tensors
        needed = {k: [n for n in names_in(v) if n in skipped.digests] for k, v in nodes.items()}
        present = sorted({name for names in needed.values() for name in names} & built.keys())
        found = dict(zip(present, Digester().digests([built[n] for n in present]), strict=True))
        if wrong := [
            k for k, v in needed.items() if any(found.get(n) != skipped.digests[n] for n in v)
        ]:
            self._refuse(entry, wrong)
        decoder, values = Decoder(_no_shards), {}
        for keys, node in nodes.items():
            is_plain = node[0] == "tensor" and not node[2].keys() & {"memory", "order"}

            def read_tensor(name: str, is_plain: bool = is_plain) -> torch.Tensor:
                if name not in skipped.digests:
                    return skipped.read_tensor(name)
                return built[name].detach() if is_plain else built[name].detach().cpu()

            values[keys] = decoder.decode(node, read_tensor)
        return _with_values(saved, values)

    def _refuse(self, entry: str, wrong: list[Keys]) -> NoReturn:
        shown = [entry_label(entry) + "".join(f"[{key!r}]" for key in keys) for keys in wrong]
        if len(shown) > _KEYS_SHOWN:
            shown[_KEYS_SHOWN:] = [f"and {len(shown) - _KEYS_SHOWN} more"]
        raise StateError(
            f'{self._checkpoint.path} was saved with frozen="skip", so it takes these tensors from '
            "the script, whose own are not the same as they were:\n  " + "\n  ".join(shown) + "\n"
            "Build them as the run's first start did: from the same pretrained weights or seed, "
            "and in the same dtype."
        )

    def _prepare(self, digests: set[str], rank: int) -> None:
        """Verify and map the files that have these tensors, or else recover the tensors."""
        checkpoint = self._checkpoint
        names = [name for name in checkpoint.manifest.files if name.startswith(prefix_of(rank))]
        if rank not in self._homes:
            places = {name: read_places(checkpoint.readable_path(name)) for name in names}
            self._homes[rank] = {digest: name for name in names for digest in places[name]}
        homes = self._homes[rank]
        needed = {homes[digest] for digest in digests} if digests <= homes.keys() else names
        for name in sorted(set(needed) - self._opened.keys()):
            try:
                checkpoint.verify([name])
                self._opened[name] = self._files.open(checkpoint.readable_path(name))[1]
            except DamagedCheckpointError as error:
                self._opened[name], self._damage[rank] = None, error
        lost = {digest for digest in digests if not self._opened.get(homes.get(digest, ""))}
        if lost := lost - self._recovered.keys():
            self._recover(lost, rank)

    def _recover(self, lost: set[str], rank: int) -> None:
        """A damaged shared file damages every checkpoint, but the script may have its tensors."""
        if (damage := self._damage.get(rank)) is None:
            raise ValueError("it refers to a frozen tensor that none of its files has")
        if self._script is None:
            raise damage
        self._recovered |= self._script.copies_of(lost)
        for name in {self._homes[rank].get(digest) for digest in lost} - {None}:
            path = self._checkpoint.readable_path(name or "")
            self._recovered |= _salvage(path, lost - self._recovered.keys())
        if not lost <= self._recovered.keys():
            raise damage
        if not self._has_warned:
            self._has_warned = True
            traincore.warn(
                f"{damage} Its frozen tensors were recovered bit for bit, with the help of the "
                "script's own, and the next save stores them again."
            )

    def _shared_tensor(self, digest: str, rank: int) -> torch.Tensor:
        """Tensors that are merely equal are stored once too, but must not share their memory."""
        is_repeat = digest in self._given
        self._given.add(digest)
        if digest in self._recovered:
            return self._recovered[digest].clone() if is_repeat else self._recovered[digest]
        read_tensor = self._opened[name := self._homes[rank][digest]]
        assert read_tensor is not None
        tensor = read_tensor(digest)
        if is_repeat and tensor.nbytes > _CLONED and not self._is_closed:
            return self._files.open(self._checkpoint.readable_path(name))[1](digest)
        return tensor.clone() if is_repeat else tensor


def _salvage(path: Path, digests: set[str]) -> dict[str, torch.Tensor]:
    """Those of a damaged file's tensors that are still whole."""
    found = {}
    for digest, place in read_places(path).items():
        if digest in digests:
            with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
                file.seek(place["start"])
                data = memoryview(file.read(min(place["size"], path.stat().st_size)))
                host = HostTensor(_DTYPES[place["dtype"]], torch.Size(place["shape"]), data)
                if host.digest() == digest:
                    found[digest] = host.copy().as_tensor()
    return found


def _is_skipped(saved: Any, keys: Keys) -> bool:
    """False where a rank's own value has taken the place of rank 0's."""
    try:
        for key in keys:
            saved = saved[key]
    except (LookupError, TypeError):
        return False
    return isinstance(saved, torch.Tensor) and saved.is_meta


def _with_values(saved: Any, values: Mapping[Keys, Any]) -> Any:
    """A copy of the containers on the way to each place, with the value put there."""
    if () in values or not values:
        return values.get((), saved)
    below: dict[Any, dict[Keys, Any]] = {}
    for (key, *rest), value in values.items():
        below.setdefault(key, {})[tuple(rest)] = value
    copy = list(saved) if isinstance(saved, tuple) else saved.copy()
    for key, inner in below.items():
        copy[key] = _with_values(saved[key], inner)
    return tuple(copy) if isinstance(saved, tuple) else copy


def _no_shards(*_: object) -> NoReturn:
    raise ValueError("a sharded tensor cannot be skipped")
