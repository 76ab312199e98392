"""A frame's payload: a line of JSON that lists the shapes, and then a packed row for each record.

Rows are packed with `struct`, because formatting floats is most of the cost of text.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple

from traincore._types.batches import Columns, RecordBatch, distinct, has_one_type, split

_ROW_START = "<Iqqd"  # the index of the row's shape, step, epoch, time
_INDEX = struct.Struct("<I")


class RowShape(NamedTuple):
    """What rows of one layout have in common."""

    phase: str
    names: tuple[str, ...]
    kinds: str
    """A letter for each name: `q` for int64, or `d` for float64."""

    @property
    def format(self) -> str:
        """A row's format, for `struct`."""
        return _ROW_START + self.kinds


class PackedRows(NamedTuple):
    """Records as they are stored, sorted by shape."""

    numbers: Sequence[int]
    by_shape: dict[RowShape, bytes]
    """Each shape's rows, end to end. They have one size, so NumPy can view them as columns."""
    order: Sequence[int]
    """For each record, the place of its shape in `by_shape`."""

    def batch(self) -> RecordBatch:
        groups = []
        numbers_by_shape = split(self.numbers, self.order)
        for (shape, rows), numbers in zip(self.by_shape.items(), numbers_by_shape, strict=True):
            flat = tuple(chain.from_iterable(struct.iter_unpack(shape.format, rows)))
            width = len(flat) // len(numbers)
            steps, epochs, times, *columns = (flat[place::width] for place in range(1, width))
            scalars = MappingProxyType(dict(zip(shape.names, columns, strict=True)))
            groups.append(Columns(shape.phase, numbers, steps, epochs, times, scalars))
        return RecordBatch(groups, self.order)


def pack(batch: RecordBatch) -> bytes:
    shapes: dict[RowShape, int] = {}
    rows = b"".join(batch.interleave([_packed(group, shapes) for group in batch.groups]))
    return json.dumps(list(shapes)).encode() + b"\n" + rows


def unpack(payload: bytes, numbers: range, wanted: range, skip_train: bool) -> PackedRows:
    """The `wanted` records among the payload's `numbers`. Raises if the payload is not valid."""
    offset = payload.index(b"\n") + 1
    shapes, sizes = shapes_and_sizes(payload[:offset])
    is_kept = [not (skip_train and shape.phase == "train") for shape in shapes]
    if not any(is_kept):
        return PackedRows((), {}, ())
    if len(shapes) == 1 and len(payload) == offset + len(numbers) * sizes[0]:
        start = offset + (wanted.start - numbers.start) * sizes[0]
        rows = payload[start : start + len(wanted) * sizes[0]]
        return PackedRows(wanted, {shapes[0]: rows}, [0] * len(wanted))
    by_index: defaultdict[int, list[bytes]] = defaultdict(list)
    kept, indices = [], []
    for number in numbers:
        (index,) = _INDEX.unpack_from(payload, offset)
        start, offset = offset, offset + sizes[index]
        if is_kept[index] and number in wanted:
            by_index[index].append(payload[start:offset])
            kept.append(number)
            indices.append(index)
    if offset > len(payload):
        raise ValueError("The last row is cut short.")
    by_shape = {shapes[index]: b"".join(rows) for index, rows in by_index.items()}
    if len(by_shape) < len(by_index):
        raise ValueError("A shape is listed twice.")
    return PackedRows(kept, by_shape, distinct(indices)[1])


def _packed(group: Columns, shapes: dict[RowShape, int]) -> Iterable[bytes]:
    """The group's rows. Their shapes are added to `shapes`."""
    names, columns = tuple(group.scalars), group.scalars.values()

    @cache
    def packer(*types: object) -> "partial[bytes]":
        kinds = "".join(["q" if each is int else "d" for each in types])
        shape = RowShape(group.phase, names, kinds)
        return partial(struct.Struct(shape.format).pack, shapes.setdefault(shape, len(shapes)))

    fields = group.steps, group.epochs, group.times, *columns
    if all(has_one_type(column, type(column[0])) for column in columns):
        return map(packer(*map(type, next(zip(*columns, strict=True), ()))), *fields)
    return [packer(*map(type, row[3:]))(*row) for row in zip(*fields, strict=True)]


@lru_cache(maxsize=16)  # most frames have the same shapes as the one before
def shapes_and_sizes(line: bytes) -> tuple[list[RowShape], list[int]]:
    shapes = [RowShape(phase, tuple(names), kinds) for phase, names, kinds in json.loads(line)]
    for shape in shapes:
        if shape.kinds.strip("qd") or len(shape.kinds) != len(shape.names):
            raise ValueError(shape.kinds)
    return shapes, [struct.calcsize(shape.format) for shape in shapes]
