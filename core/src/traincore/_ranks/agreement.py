"""Finding whether the ranks agree: on values, or on the outcome of work that each does alone."""

from collections.abc import Callable
from hashlib import blake2b
from typing import TypeVar

from traincore._ranks.base import SingleProcess
from traincore._types.errors import DamagedCheckpointError, StateError

T = TypeVar("T")


def equal_on_all_ranks(ranks: SingleProcess, place: str, *values: object) -> list[bool]:
    """For each plain value, whether all ranks have the same. Only a hash of it is sent."""
    own = [blake2b(ascii(each).encode(), digest_size=8).digest() for each in values]
    return [len(set(hashes)) == 1 for hashes in zip(*ranks.exchange(place, own), strict=True)]


def on_every_rank(ranks: SingleProcess, place: str, work: Callable[[], T]) -> T:
    """Return this rank's result, unless any rank has refused the state or found damage."""
    try:
        result = work()
    except (StateError, DamagedCheckpointError) as error:
        _raise_first(ranks, place, (isinstance(error, DamagedCheckpointError), str(error)))
        raise
    _raise_first(ranks, place, None)
    return result


def _raise_first(ranks: SingleProcess, place: str, own: tuple[bool, str] | None) -> None:
    """Raise the lowest rank's error, unless this rank is about to raise the same."""
    for rank, report in enumerate(ranks.exchange(place, own)):
        if report is not None and report == own:
            return
        if report is not None:
            is_damage, text = report
            raise (
                DamagedCheckpointError(text) if is_damage else StateError(f"On rank {rank}: {text}")
            )
