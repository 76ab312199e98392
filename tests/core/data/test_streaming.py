"""Streaming datasets, and loaders that have a `state_dict`."""

import random

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from support.resuming import (
    assert_exact_everywhere,
    history_after,
    looping,
    numbers_in,
    warnings_in,
)
from support.training import Augmented

ROWS = datasets.Dataset.from_dict({"x": [[float(i), i / 2] for i in range(12)]})


def stream(rows=12):
    return ROWS.take(rows).to_iterable_dataset(num_shards=2).with_format("torch")


def shuffled(rows=12):
    return stream(rows).shuffle(seed=1, buffer_size=5)


def noisy():
    return stream().map(lambda row: {"x": row["x"] + random.random()})


def set_epoch(loader, epoch):
    getattr(loader, "dataset", loader).set_epoch(epoch)
    return loader


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SCRIPTS = {
    "bare": looping(lambda: stream(4)),
    "batched": looping(lambda: stream().batch(3)),
    "batched, set_epoch": looping(lambda: stream().batch(5), set_epoch),
    "batched, left early": looping(lambda: stream().batch(3), break_at=2),
    "mapped and filtered": looping(lambda: noisy().filter(lambda r: r["x"][1] != 2).batch(3)),
    "mapped in batches": looping(lambda: stream(4).map(dict, batched=True, batch_size=3)),
    "shuffled": looping(lambda: shuffled().batch(3)),
    "shuffled, set_epoch": looping(lambda: shuffled(4), set_epoch),
    "interleaved": looping(
        lambda: datasets.interleave_datasets([stream(6), stream(4)], [0.5, 0.5], seed=3).batch(2)
    ),
    "iter": looping(shuffled, lambda data, epoch: set_epoch(data, epoch).iter(3)),
    "DataLoader": looping(lambda: DataLoader(shuffled(), 3), set_epoch),
    "DataLoader, draws": looping(lambda: DataLoader(noisy(), 3)),
    "DataLoader, persistent": looping(lambda: DataLoader(shuffled(), 3, **PERSISTENT), set_epoch),
    "stateful": looping(lambda: StatefulDataLoader(stream(), 3)),
    "stateful, draws": looping(lambda: StatefulDataLoader(noisy(), 5), set_epoch),
    "stateful, shuffled": looping(lambda: StatefulDataLoader(shuffled(), 3), set_epoch),
    "stateful, workers": looping(lambda: StatefulDataLoader(stream(), 3, num_workers=2)),
    "stateful, persistent": looping(
        lambda: StatefulDataLoader(stream(), 3, **PERSISTENT), set_epoch
    ),
}
STATEFUL_SCRIPTS = {
    "shuffled": looping(lambda: StatefulDataLoader(Augmented(7), 2, shuffle=True)),
    "left early": looping(lambda: StatefulDataLoader(Augmented(8), 2, shuffle=True), break_at=2),
    "torch's sampler": looping(
        lambda: StatefulDataLoader(Augmented(7), 2, sampler=RandomSampler(range(7)))
    ),
    "workers": looping(lambda: StatefulDataLoader(range(7), 2, shuffle=True, num_workers=2)),
    "workers that draw": looping(
        lambda: StatefulDataLoader(Augmented(7), 2, shuffle=True, num_workers=2)
    ),
    "persistent": looping(lambda: StatefulDataLoader(range(7), 2, shuffle=True, **PERSISTENT)),
    "in a generator": looping(
        lambda: StatefulDataLoader(Augmented(7), 2, shuffle=True),
        lambda loader, _: (lambda: (yield from loader))(),
    ),
    "anew": looping(list, lambda *_: StatefulDataLoader(Augmented(7), 2, shuffle=True)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_streaming_dataset_resumes_exactly_and_silently(name, tmp_path, caplog):
    assert_exact_everywhere(tmp_path, SCRIPTS[name], caplog)


@pytest.mark.parametrize("name", STATEFUL_SCRIPTS)
def test_a_stateful_loader_resumes_exactly_and_silently(name, tmp_path, caplog):
    assert_exact_everywhere(tmp_path, STATEFUL_SCRIPTS[name], caplog)


@pytest.mark.parametrize("wrap", [lambda data: data.batch(3), lambda data: DataLoader(data, 3)])
def test_a_streaming_dataset_may_also_be_in_state(wrap, tmp_path, caplog):
    def script(run):
        loader = wrap(stream())
        run.add_state("data", getattr(loader, "dataset", loader))
        looping(lambda: loader)(run)

    assert_exact_everywhere(tmp_path, script, caplog)


@pytest.mark.parametrize("make", [lambda: stream(5), lambda: StatefulDataLoader(stream(10), 2)])
def test_a_pass_that_accumulation_has_read_to_its_end_is_not_begun_again(make, tmp_path):
    script = looping(make, accumulate=2)
    unbroken = history_after(tmp_path / "unbroken", script)
    assert history_after(tmp_path / "resumed", script, *[1] * 20) == unbroken


def test_an_exact_state_dict_spares_loading_the_done_samples(tmp_path):
    loaded = []
    data = stream().map(lambda row: loaded.append(row) or row)
    history_after(tmp_path, looping(lambda: StatefulDataLoader(data, 3)), 3)
    assert len(loaded) <= 3 * 12 + 3  # the batch that was fetched before the kill


def test_a_pass_too_long_to_replay_goes_on_from_its_state_dict_and_says_so(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("traincore._data.stateful.LONGEST_REPLAY", 1)
    history_after(tmp_path, looping(lambda: shuffled().batch(3)), 2)
    assert "leaves out the samples in its shuffle buffer" in warnings_in(caplog)[0]


def test_persistent_workers_of_a_stateful_loader_that_draw_are_told_of(tmp_path, caplog):
    history_after(tmp_path, looping(lambda: StatefulDataLoader(Augmented(8), 2, **PERSISTENT)), 5)
    assert "persistent workers of a StatefulDataLoader" in warnings_in(caplog)[0]


def test_a_stream_for_evaluation(tmp_path, caplog):
    def script(run):
        held_out = stream().batch(4)
        for _ in run.epochs(3):
            [run.log({"batch": torch.rand(()).item()}) for _ in run.train("ab")]
            [run.log({"score": numbers_in(batch)}) for batch in run.evaluate(held_out)]

    assert_exact_everywhere(tmp_path, script, caplog)
