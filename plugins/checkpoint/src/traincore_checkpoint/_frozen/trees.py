"""How a file's JSON tree names the tensors that were taken out of the file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Keys = tuple[Any, ...]
"""The keys and indices that lead from an entry to a value inside it."""

SHARED_FEATURE = "shared-tensors"
SKIPPED_FEATURE = "skipped-tensors"


class FrozenTree(NamedTuple):
    """A file's tree, with the digest of each tensor that is not in the file, by its name."""

    shared: dict[str, str]
    skipped: dict[str, str]
    tree: Any

    def wrapped(self) -> Any:
        """It refers to `shared` and `skipped`, so they may change until the header is made."""
        return ["frozen", self.shared, self.skipped, self.tree]

    @classmethod
    def unwrap(cls, stored: Any) -> "FrozenTree":
        match stored:
            case ["frozen", dict(shared), dict(skipped), tree]:
                return cls(shared, skipped, tree)
        return cls({}, {}, stored)


def leaves(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, list[Any]]]:
    """The nodes below plain dicts, lists and tuples that are none of those, nor a JSON value."""
    match node:
        case ["dict" | "OrderedDict", names, nodes] if list not in set(map(type, names)):
            items = zip(names, nodes, strict=True)
        case ["list" | "tuple", nodes]:
            items = zip(range(len(nodes)), nodes, strict=True)
        case _:
            yield from [(keys, node)] if isinstance(node, list) else ()
            return
    for key, child in items:
        if type(child) is list:
            yield from leaves(child, (*keys, key))


def names_in(node: Any) -> Iterator[str]:
    """The names of the stored tensors that a node refers to."""
    match node:
        case ["tensor", str(name), dict()]:
            yield name
        case list() | tuple():
            for child in node:
                yield from names_in(child)


def skippable_names(tree: Any) -> set[str]:
    """The tensors that only appear where a resume can put the script's own back."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for _, node in leaves(tree):
        names[node[0] in ("tensor", "subclass", "sparse")].update(names_in(node))
    return names[True] - names[False]
