"""Records by column, so that the journal and the sinks can work once a batch, not once a record."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import chain, count, islice, repeat, starmap
from types import MappingProxyType
from typing import NamedTuple, TypeVar, overload

from traincore._types.records import Media, Record, with_media

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Sink = TypeVar("Sink")


class Columns(NamedTuple):
    """The records of a batch that share a phase and names. Each column has an item per record."""

    phase: str
    """As in `Record`."""
    numbers: Sequence[int]
    """The records' places in the history. Other groups' records may lie between them."""
    steps: Sequence[int]
    """Each record's step."""
    epochs: Sequence[int]
    """Each record's epoch."""
    times: Sequence[float]
    """Each record's time."""
    scalars: Mapping[str, Sequence[float]]
    """A column of `int`s and `float`s for each bare name."""


class RecordBatch(Sequence[Record]):
    """An immutable sequence of records, held by column. A `Record` is made only when it is read.

    `order` has the index of each record's group. `RecordBatch.of` works that out for you.
    """

    groups: Sequence[Columns]
    """Every record is in one group. They are in the order of their first records."""
    media: Mapping[int, Mapping[str, Media]]
    """The media of the records that have any, by index in this batch and by bare name."""

    def __init__(
        self,
        groups: Sequence[Columns],
        order: Sequence[int],
        media: Mapping[int, Mapping[str, Media]] = MappingProxyType({}),
    ) -> None:
        self.groups, self._order, self.media = tuple(groups), order, media

    @classmethod
    def of(cls, records: Iterable[Record]) -> "RecordBatch":
        """These records as a batch. A batch is returned as it is."""
        if isinstance(records, RecordBatch):
            return records
        if not (records := list(records)):
            return cls((), ())
        numbers, steps, epochs, times, phases, *_ = zip(*records, strict=True)
        scalars = [dict(record.scalars) for record in records]
        media = {index: record.media for index, record in enumerate(records) if record.media}
        return add_media(batch_of_fields(numbers, steps, epochs, times, phases, scalars), media)

    def interleave(self, by_group: Iterable[Iterable[T]]) -> Iterator[T]:
        """Take an item per record for each of `groups`, and yield them in the records' order."""
        iterators = [iter(items) for items in by_group]
        if len(iterators) == 1:
            return islice(iterators[0], len(self))
        return map(next, map(iterators.__getitem__, self._order))

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Record]:
        records = self.interleave(map(_records, self.groups))
        return starmap(self._with_media, enumerate(records)) if self.media else records

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return list(self)[index]
        group = self.groups[self._order[index]]
        row = self._order[:index].count(self._order[index])
        fields = group.numbers[row], group.steps[row], group.epochs[row], group.times[row]
        values = MappingProxyType({name: column[row] for name, column in group.scalars.items()})
        return self._with_media(index % len(self), Record(*fields, group.phase, values))

    def __repr__(self) -> str:
        return f"<RecordBatch of {len(self)} records in {len(self.groups)} groups>"

    def _with_media(self, index: int, record: Record) -> Record:
        return with_media(record, self.media[index]) if index in self.media else record


def by_column(
    write_records: Callable[[Sink, RecordBatch], None],
) -> Callable[[Sink, Sequence[Record]], None]:
    """Have a sink's `write_records` method get a `RecordBatch`. Put it under `@hookimpl`.

    The method can still be called with any sequence of records.
    """

    @wraps(write_records)
    def convert(self: Sink, records: Sequence[Record]) -> None:
        write_records(self, RecordBatch.of(records))

    vars(convert)["_by_column"] = True
    return convert


def is_by_column(function: object) -> bool:
    return hasattr(function, "_by_column")


def batch_of_fields(
    numbers: Sequence[int],
    steps: Sequence[int],
    epochs: Sequence[int],
    times: Sequence[float],
    phases: Sequence[str],
    scalars: Sequence[dict[str, float]],
) -> RecordBatch:
    """A batch from sequences that have an item for each of one or more records."""
    all_names, order = distinct_names(scalars)
    if phases.count(phases[0]) == len(phases):
        shapes = [(phases[0], names) for names in all_names]
    else:
        shapes, order = distinct(zip(phases, map(all_names.__getitem__, order), strict=True))
    fields = [split(field, order) for field in (numbers, steps, epochs, times)]
    groups = []
    for index, ((phase, names), rows) in enumerate(zip(shapes, split(scalars, order), strict=True)):
        values = tuple(chain.from_iterable(map(dict.values, rows)))
        columns = {name: values[place :: len(names)] for place, name in enumerate(names)}
        groups.append(
            Columns._make([phase, *(f[index] for f in fields), MappingProxyType(columns)])
        )
    return RecordBatch(groups, order)


def concatenate(batches: Sequence[RecordBatch]) -> RecordBatch:
    """One batch of several that have no media."""
    if len(batches) == 1:
        return batches[0]
    parts = [group for batch in batches for group in batch.groups]
    _, indices = distinct((group.phase, *group.scalars) for group in parts)
    order: list[int] = []
    start = 0
    for batch in batches:
        own = indices[start : (start := start + len(batch.groups))]
        order += own * len(batch) if len(own) == 1 else map(own.__getitem__, batch._order)
    return RecordBatch([_joined(alike) for alike in split(parts, indices)], order)


def add_media(batch: RecordBatch, media: Mapping[int, Mapping[str, Media]]) -> RecordBatch:
    return RecordBatch(batch.groups, batch._order, media)


def split(items: Sequence[T], order: Sequence[int]) -> list[tuple[T, ...]]:
    """The items of each group, given each item's group. It undoes `RecordBatch.interleave`."""
    if order.count(0) == len(order):
        return [tuple(items)]
    by_group: defaultdict[int, list[T]] = defaultdict(list)
    for group, item in zip(order, items, strict=True):
        by_group[group].append(item)
    return [tuple(each) for each in by_group.values()]


def distinct(keys: Iterable[Key]) -> tuple[list[Key], list[int]]:
    """The distinct keys, and each key's index among them."""
    indices: defaultdict[Key, int] = defaultdict(count().__next__)
    order = list(map(indices.__getitem__, keys))
    return list(indices), order


def distinct_names(rows: Sequence[Mapping[str, object]]) -> tuple[list[tuple[str, ...]], list[int]]:
    """`distinct` of each row's names. It is quick if all have the first row's, as is usual."""
    first, names = list(rows[0]), list(chain.from_iterable(rows))
    if len(names) == len(first) * len(rows) and names == first * len(rows):
        return [tuple(first)], [0] * len(rows)
    return distinct(map(tuple, rows))


def has_one_type(values: Iterable[object], kind: type) -> bool:
    types = list(map(type, values))
    return types.count(kind) == len(types)  # twice as fast as a set


def _joined(groups: Sequence[Columns]) -> Columns:
    phases, *fields, scalars = zip(*groups, strict=True)
    by_name = {name: _end_to_end(each[name] for each in scalars) for name in scalars[0]}
    return Columns._make([phases[0], *map(_end_to_end, fields), MappingProxyType(by_name)])


def _end_to_end(parts: Iterable[Sequence[T]]) -> tuple[T, ...]:
    joined: list[T] = []
    for part in parts:
        joined += part
    return tuple(joined)


def _records(group: Columns) -> Iterator[Record]:
    names, columns = tuple(group.scalars), group.scalars.values()
    rows = zip(*columns, strict=True) if names else repeat(())
    values = map(MappingProxyType, map(dict, map(zip, repeat(names), rows)))
    fields = group.numbers, group.steps, group.epochs, group.times
    return map(Record, *fields, repeat(group.phase), values)
