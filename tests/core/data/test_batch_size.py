"""A resume in the middle of a pass with another batch size."""

import pytest
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support.resuming import attempt, warnings_in

DATA = range(24)
ROWS = Dataset.from_dict({"x": list(DATA)})


def stream(size):
    return ROWS.to_iterable_dataset().batch(size)


def batches(batch_size):
    for start in DATA[::batch_size]:
        yield DATA[start : start + batch_size]


LOADERS = {
    "shuffled": lambda size: DataLoader(DATA, size, shuffle=True),
    "workers": lambda size: DataLoader(DATA, size, shuffle=True, num_workers=2),
    "batch_sampler": lambda size: DataLoader(DATA, batch_sampler=BatchSampler(DATA, size, False)),
    "sampler": lambda size: DataLoader(ROWS, None, sampler=BatchSampler(DATA, size, False)),
    "prepared": lambda size: Accelerator(cpu=True).prepare(DataLoader(DATA, size, shuffle=True)),
    "stateful": lambda size: StatefulDataLoader(DATA, size, shuffle=True),
    "stream": stream,
    "generator": batches,
}


def samples_of(folder, loader, checkpoints=None):
    """The samples of the batches that one attempt trains on, by the batches' indices."""
    seen = {}

    def script(run):
        for batch in run.train(loader()):
            seen[run.batch] = [int(x) for x in (batch["x"] if isinstance(batch, dict) else batch)]

    attempt(folder, script, checkpoints)
    return seen


@pytest.mark.parametrize("name", LOADERS)
def test_it_is_named_once_and_every_sample_is_still_seen_once(name, tmp_path, caplog):
    before = samples_of(tmp_path, lambda: LOADERS[name](2), 4)
    after = samples_of(tmp_path, lambda: LOADERS[name](4))
    [warning] = warnings_in(caplog)
    assert "batch_size was 2 and is now 4" in warning
    assert sorted(x for batch in (*before.values(), *after.values()) for x in batch) == list(DATA)
    assert list(after) == [2, 3, 4, 5]


def test_samples_that_are_repeated_are_counted(tmp_path, caplog):
    samples_of(tmp_path, lambda: DataLoader(DATA, 2), 5)
    assert samples_of(tmp_path, lambda: DataLoader(DATA, 8), 1) == {1: list(range(8, 16))}
    assert samples_of(tmp_path, lambda: DataLoader(DATA, 8)) == {2: list(range(16, 24))}
    [warning] = warnings_in(caplog)
    assert "repeats 2 of them" in warning


def test_a_pass_whose_batches_were_all_done_stays_done(tmp_path):
    samples_of(tmp_path, lambda: DataLoader(DATA, 12), 2)
    assert samples_of(tmp_path, lambda: DataLoader(DATA, 5)) == {}


def test_at_an_epochs_end_it_needs_no_warning(tmp_path, caplog):
    for epochs, size in ((1, 2), (2, 4)):
        loader = DataLoader(DATA, size)
        attempt(tmp_path, lambda run, n=epochs, x=loader: [[*run.train(x)] for _ in run.epochs(n)])
    assert not warnings_in(caplog)
