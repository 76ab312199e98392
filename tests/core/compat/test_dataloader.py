"""Each test fails if torch or torchdata changes a private name that the core relies on."""

import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from traincore._compat import dataloader
from traincore._compat.dataloader import ResumableIterator


class Draws:
    """A worker's state that is torch's generator alone."""

    def __init__(self, collate, saved):
        if saved:
            torch.set_rng_state(torch.tensor(saved["torch"], dtype=torch.uint8))

    def capture(self):
        return {"torch": torch.get_rng_state().tolist()}


class EagerSampler(RandomSampler):
    """It draws when `iter` is called, so it shows how often torch calls that."""

    def __iter__(self):
        return iter(torch.randperm(len(self)).tolist())


def noisy(samples):
    return [sample + torch.rand(()).item() for sample in samples]


def make(**options):
    torch.manual_seed(0)
    return DataLoader(range(10), 2, sampler=EagerSampler(range(10)), collate_fn=noisy, **options)


def persistent():
    return make(num_workers=2, persistent_workers=True)


def tracked(loader, *saved):
    dataloader.keep_iterator(loader, iterator := ResumableIterator(Draws, *saved))
    return iterator


def test_a_pass_can_start_at_any_batch_with_its_workers_as_they_were():
    expected = list(make(num_workers=2))
    (first := ResumableIterator(Draws)).start(make(num_workers=2))
    done = [next(first) for _ in range(3)]
    (second := ResumableIterator(Draws, first.workers)).start(make(num_workers=2), skip=3)
    assert done + list(second) == expected


def test_a_persistent_loader_uses_the_iterator_that_it_is_given_and_can_take_over_its_workers():
    plain = persistent()
    expected = [list(plain), list(plain)]
    first = tracked(loader := persistent())
    assert list(loader) == expected[0]
    state = torch.get_rng_state()
    tracked(loader := persistent(), first.workers, first.seed_state)
    torch.set_rng_state(state)
    assert list(loader) == expected[1]


def test_prefetched_batches_are_counted_and_drained():
    iterator = tracked(loader := persistent())
    before = dataloader.progress_of(loader)
    next(iter(loader))
    assert dataloader.progress_of(loader) != before
    assert iterator.prefetched == 4
    iterator.drain()
    assert (iterator.prefetched, sorted(iterator.workers)) == (0, [0, 1])


def test_workers_are_ended_when_their_iterator_is_replaced():
    iterator = tracked(
        loader := DataLoader(
            "a", num_workers=1, persistent_workers=True, collate_fn=lambda _: os.getpid()
        )
    )
    [pid] = loader
    assert not iterator.has_dead_workers()
    dataloader.keep_iterator(loader, None)
    assert iterator.has_dead_workers()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_only_an_ordinary_loader_whose_workers_have_not_started_can_skip():
    loader = persistent()
    assert dataloader.can_skip(loader)
    assert not dataloader.can_skip(StatefulDataLoader("a"))
    list(dataloader.without_persistence(loader))
    assert dataloader.kept_iterator(loader) is None
    iterator = iter(loader)
    assert dataloader.has_persistent_workers(iterator)
    assert dataloader.kept_iterator(loader) is iterator
    assert not dataloader.can_skip(loader)
    assert not dataloader.has_persistent_workers(iter(make()))


def test_the_wait_for_a_worker_is_recognised():
    iterator, waits = iter(make(num_workers=1)), set()
    sys.setprofile(lambda frame, *_: waits.add(dataloader.is_waiting_for_worker(frame)))
    try:
        next(iterator)
    finally:
        sys.setprofile(None)
    assert waits == {False, True}


def test_a_stateful_loader_starts_afresh_once_its_loading_is_finished():
    next(iter(first := StatefulDataLoader(range(3), None)))
    (second := StatefulDataLoader(range(3), None)).load_state_dict(first.state_dict())
    dataloader.finish_loading(second)
    assert list(second) == [0, 1, 2]
