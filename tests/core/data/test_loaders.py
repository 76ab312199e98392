"""Resuming loaders beyond the ordinary one."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from support.resuming import (
    assert_exact_everywhere,
    history_after,
    looping,
    numbers_in,
    resumed_and_unbroken,
    warnings_in,
)
from support.training import Augmented, CrashError, Job, Parts, crash_at, plain, train
from traincore import Run


class Cursor:
    """Goes on from pass to pass, and keeps its own position."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at
            if self.at % 4 == 0:
                return

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def looping_over(make_loader, wrap=lambda loader: loader):
    def script(run):
        np.random.seed(0)
        loader = make_loader()
        for _ in run.epochs(3):
            for batch in run.train(wrap(loader)):
                first = batch[0] if isinstance(batch, list) else batch
                run.log({"x": torch.as_tensor(first).sum(), "dropout": torch.rand(())})

    return script


def shuffled(**options):
    return DataLoader(Augmented(8), batch_size=2, shuffle=True, **options)


@pytest.mark.parametrize("step", [1, 4, 6])
@pytest.mark.parametrize(
    "script",
    [
        looping_over(Cursor),
        looping_over(
            lambda: DataLoader(Augmented(4), batch_size=None, shuffle=True, num_workers=2)
        ),
        looping_over(
            lambda: DataLoader(Augmented(8), 2, sampler=WeightedRandomSampler(range(1, 9), 8))
        ),
        looping_over(
            lambda: DataLoader(
                Augmented(8),
                batch_sampler=BatchSampler(
                    torch.utils.data.RandomSampler(range(8), generator=torch.Generator()), 2, True
                ),
            )
        ),
        looping_over(lambda: shuffled(num_workers=2), lambda loader: (batch for batch in loader)),
        looping_over(
            lambda: shuffled(generator=torch.Generator()), lambda x: tqdm(x, disable=None)
        ),
        looping_over(lambda: StatefulDataLoader(Augmented(8), 2, shuffle=True)),
        looping_over(list, lambda _: (random.random() for _ in range(4))),
    ],
    ids=[
        "state_dict",
        "unbatched",
        "weighted",
        "batch sampler",
        "wrapped",
        "tqdm",
        "torchdata",
        "generator",
    ],
)
def test_other_loaders_resume_exactly_and_silently(script, step, tmp_path, caplog):
    resumed, unbroken = resumed_and_unbroken(tmp_path, script, step)
    assert resumed == unbroken
    assert not caplog.messages


SEEDS = itertools.count()


def through_a_buffer(_):
    buffer = list(range(100, 104))
    for item in range(8):
        index = torch.randint(len(buffer), ()).item()
        buffer[index], item = item, buffer[index]
        yield item


def peeked():
    next(iter(loader := shuffled(num_workers=1, persistent_workers=True)))
    return loader


class Drifting:
    """Keeps a count of its passes that nothing saves."""

    passes = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(range(4), self.passes).tolist())


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (looping_over(lambda: shuffled(num_workers=2, in_order=False)), "in_order=False"),
        (looping_over(peeked), "not started by traincore"),
        (
            looping_over(
                lambda: DataLoader(
                    random_split(range(40), [8, 32], torch.Generator().manual_seed(next(SEEDS)))[0],
                    2,
                )
            ),
            "split differently",
        ),
        (looping_over(Drifting), "other batches than before"),
        (looping_over(lambda: DataLoader(range(4), sampler=Drifting())), "other batches than"),
        (looping_over(itertools.count, lambda it: itertools.islice(it, 4)), "is an iterator"),
        (looping_over(list, through_a_buffer), "draw in turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_where_exactness_cannot_be_promised_it_is_said_once(script, reason, tmp_path, caplog):
    resumed_and_unbroken(tmp_path, script, 6)
    assert sum("may not be exact" in m and reason in m for m in caplog.messages) == 1


def test_a_persistent_loader_can_still_be_iterated_directly(tmp_path):
    def passes(loop):
        torch.manual_seed(0)
        loader = shuffled(num_workers=2, persistent_workers=True)
        return [x.tolist() for each in (loop, iter, loop) for x, _ in each(loader)], torch.rand(())

    with Run(tmp_path, plugins=["checkpoint"]) as run:
        assert passes(run.train) == passes(iter)


def test_running_a_notebooks_cell_again_with_the_same_objects(tmp_path):
    job = Job(workers=2, persistent=True, plugins=["checkpoint"])
    parts = Parts(job)
    with pytest.raises(CrashError):
        train(tmp_path, job, crash_at("batch", 10), parts)
    assert train(tmp_path, job, parts=parts) == plain(job)


@pytest.mark.parametrize(
    ("make", "wrap", "reason"),
    [
        (lambda: shuffled(generator=torch.Generator()), lambda x: (b for b in x), "cannot see it"),
        (lambda: shuffled(generator=torch.Generator()), enumerate, "cannot see it"),
        (lambda: shuffled(num_workers=1, persistent_workers=True), enumerate, "cannot see it"),
        (lambda: itertools.cycle(range(7)), lambda x: itertools.islice(x, 4), "is an iterator"),
        (lambda: (x for x in range(20)), lambda x: itertools.islice(x, 4), "is an iterator"),
        (peeked, lambda x: x, "not started by traincore"),
    ],
)
@pytest.mark.parametrize("epochs_done", [1, 2])
def test_what_cannot_be_restored_is_told_of_at_an_epochs_end(
    make, wrap, reason, epochs_done, tmp_path, caplog
):
    history_after(tmp_path, looping(make, lambda loader, _: wrap(loader)), 5 * epochs_done)
    [warning] = warnings_in(caplog)
    assert reason in warning


def passing_on(loader):
    yield from loader


def reading_ahead(loader):
    batches = iter(loader)
    batch = next(batches)
    for following in batches:
        yield batch
        batch = following
    yield batch


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (list, lambda _: (torch.rand(()) for _ in range(4))),
        (list, lambda _: iter([1, 2, 3])),
        (list, lambda _: itertools.islice(itertools.count(), 3)),
        (list, lambda _: itertools.chain([1, 2], [3])),
        (shuffled, iter),
        (shuffled, enumerate),
        (shuffled, lambda loader: zip(loader, loader, strict=True)),
        (shuffled, lambda loader: itertools.islice(loader, 3)),
        (shuffled, reading_ahead),
        (lambda: shuffled(generator=torch.Generator()), passing_on),
        (lambda: shuffled(num_workers=1, persistent_workers=True), passing_on),
    ],
)
def test_an_iterator_that_is_made_afresh_resumes_exactly_and_silently(make, wrap, tmp_path, caplog):
    assert_exact_everywhere(tmp_path, looping(make, lambda loader, _: wrap(loader)), caplog)


def test_a_loader_that_the_run_never_sees_is_caught_by_the_redone_steps(tmp_path, caplog):
    def script(run):
        outside = shuffled(generator=torch.Generator())
        for _ in run.epochs(3):
            for _ in run.train([numbers_in(batch) for batch in outside]):
                if run.step == 6 and not run.resumed:
                    raise InterruptedError

    with pytest.raises(InterruptedError), Run(tmp_path, plugins=["checkpoint"]) as run:
        script(run)
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        script(run)
    assert "this resume is not exact" in caplog.text
