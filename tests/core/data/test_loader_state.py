"""What a loader keeps between passes is restored, unless the script makes it anew."""

import random
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from support.resuming import (
    assert_exact_everywhere,
    attempt,
    history_after,
    looping,
    numbers_in,
    warnings_in,
)
from support.training import Augmented

GENERATORS = {
    "python": (random.Random, lambda own: own.random()),
    "numpy": (np.random.default_rng, lambda own: own.random()),
    "legacy numpy": (np.random.RandomState, lambda own: own.rand()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda own: torch.rand((), generator=own).item(),
    ),
}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Noisy(Dataset):
    def __init__(self, kind="numpy"):
        self.make, self.draw = GENERATORS[kind]
        self.transforms = [SimpleNamespace(generator=self.make(1))]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.draw(self.transforms[0].generator)


class NeverDraws(Noisy):
    def __getitem__(self, index):
        return index


class SeedsEachSample(Noisy):
    def __getitem__(self, index):
        self.transforms[0].generator = self.make(index)
        return super().__getitem__(index)


class MakesItOnFirstUse(Noisy):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(torch.initial_seed())
        return self.generator.random()


class CountsItsEpochs(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(100), 4))


def seeded_in_place(loader, epoch):
    loader.dataset.transforms[0].generator.seed(epoch)
    return loader


def replaced(seed):
    def top(loader, epoch):
        loader.dataset.transforms[0].generator = np.random.default_rng(seed(epoch))
        return loader

    return top


def seed_worker(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.transforms[0].generator = np.random.default_rng(torch.initial_seed())


def collating_with_noise():
    own = random.Random(1)
    return DataLoader(range(6), 2, collate_fn=lambda samples: sum(samples) + own.random())


def drawing(own):
    for _ in range(3):
        yield own.random()


SCRIPTS = {
    **{kind: looping(lambda kind=kind: DataLoader(Noisy(kind), 2)) for kind in GENERATORS},
    "in a subset": looping(lambda: DataLoader(Subset(Noisy(), range(5)), 2, shuffle=True)),
    "in a closure": looping(collating_with_noise),
    "an argument": looping(lambda: random.Random(1), lambda own, _: drawing(own)),
    "loader anew": looping(Noisy, lambda data, _: DataLoader(data, 2)),
    "dataset anew": looping(list, lambda *_: DataLoader(Noisy(), 2)),
    "never drawn from": looping(lambda: DataLoader(NeverDraws(), 2)),
    "seeded by sample": looping(lambda: DataLoader(SeedsEachSample(), 2)),
    "seeded by epoch": looping(lambda: DataLoader(Noisy("python"), 2), seeded_in_place),
    "replaced by epoch": looping(lambda: DataLoader(Noisy(), 2), replaced(int)),
    "replaced, one seed": looping(lambda: DataLoader(Noisy(), 2), replaced(lambda _: 1)),
    "workers": looping(lambda: DataLoader(Noisy(), 1, num_workers=2)),
    "persistent": looping(lambda: DataLoader(Noisy(), 2, worker_init_fn=seed_worker, **PERSISTENT)),
    "made in a worker": looping(lambda: DataLoader(MakesItOnFirstUse(), 2, num_workers=1)),
    "epoch counter": looping(lambda: DataLoader(CountsItsEpochs(), 2)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_generators_and_counters_inside_a_loader_are_restored(name, tmp_path, caplog):
    assert_exact_everywhere(tmp_path, SCRIPTS[name], caplog)


def test_persistent_copies_of_an_iterable_dataset_are_restored_and_told_of(tmp_path, caplog):
    script = looping(lambda: DataLoader(CountsItsEpochs(), 4, **PERSISTENT))
    unbroken = history_after(tmp_path / "unbroken", script)
    assert history_after(tmp_path / "in a pass", script, 4) == unbroken
    assert not warnings_in(caplog)
    assert history_after(tmp_path / "between passes", script, 3) == unbroken
    assert ["copies of an IterableDataset" in warning for warning in warnings_in(caplog)] == [True]


def test_a_generator_that_training_and_evaluation_share(tmp_path, caplog):
    def script(run):
        data = Noisy()
        training, held_out = DataLoader(data, 2), DataLoader(data, 3)
        for _ in run.epochs(3):
            for batch in run.train(training):
                run.log({"batch": numbers_in(batch)})
                [run.log({"score": numbers_in(each)}) for each in run.evaluate(held_out)]

    assert_exact_everywhere(tmp_path, script, caplog)


def test_a_generator_in_state_is_left_to_the_state(tmp_path, caplog):
    def script(run):
        data = Noisy()
        own = run.add_state("own", data.transforms[0].generator)
        looping(lambda: DataLoader(data, 2), lambda loader, _: (own.random(), loader)[1])(run)

    assert_exact_everywhere(tmp_path, script, caplog)


def with_generator():
    return DataLoader(Augmented(6), 2, shuffle=True, generator=torch.Generator().manual_seed(1))


def in_a_module():
    (module := ModuleType("data")).loader = with_generator()
    return module


def in_a_closure():
    loader = with_generator()
    return lambda: loader


def deep_inside():
    return SimpleNamespace(data=SimpleNamespace(splits={"train": [(with_generator(),)]}))


def in_a_class():
    return type("Data", (), {"loader": with_generator()})


class Slotted:
    __slots__ = ("loader",)

    def __init__(self):
        self.loader = with_generator()


@pytest.mark.parametrize(
    ("make", "find"),
    [
        (in_a_module, lambda module: module.loader),
        (in_a_closure, lambda get: get()),
        (deep_inside, lambda holder: holder.data.splits["train"][0][0]),
        (in_a_class, lambda holder: holder.loader),
        (lambda: in_a_class()(), lambda holder: holder.loader),
        (Slotted, lambda holder: holder.loader),
    ],
)
def test_after_one_pass_a_loader_is_restored_wherever_it_is_kept(make, find, tmp_path, caplog):
    script = looping(make, lambda holder, _: find(holder))
    assert history_after(tmp_path / "resumed", script, 4) == history_after(tmp_path / "a", script)
    assert not warnings_in(caplog)


def test_a_wrong_guess_after_one_pass_is_told_of(tmp_path, caplog):
    def seeded_again(loader, epoch):
        loader.generator.manual_seed(1)
        return loader

    script = looping(with_generator, seeded_again)
    unbroken = history_after(tmp_path / "unbroken", script)
    assert history_after(tmp_path / "after two", script, 8) == unbroken
    assert not warnings_in(caplog)
    history_after(tmp_path / "after one", script, 4)
    assert ["the guess was wrong" in warning for warning in warnings_in(caplog)] == [True]


def test_a_second_stages_loader_is_long_lived_too(tmp_path, caplog):
    def script(run):
        for last_epoch, seed in ((1, 1), (4, 2)):
            loader = DataLoader(range(4), 2, True, generator=torch.Generator().manual_seed(seed))
            for _ in run.epochs(last_epoch):
                [run.log({"batch": numbers_in(batch)}) for batch in run.train(loader)]

    assert history_after(tmp_path / "resumed", script, 9) == history_after(tmp_path / "a", script)
    assert not warnings_in(caplog)


def test_a_notebooks_cell_that_is_run_again_with_the_same_dataset(tmp_path, caplog):
    loader = DataLoader(Noisy(), 2)
    script = looping(lambda: loader)
    attempt(tmp_path / "resumed", script, 8)
    unbroken = history_after(tmp_path / "unbroken", looping(lambda: DataLoader(Noisy(), 2)))
    assert history_after(tmp_path / "resumed", script) == unbroken
    assert not warnings_in(caplog)


def test_the_tracked_loaders_do_not_grow_with_the_passes(tmp_path):
    sizes = []

    def script(run):
        for _ in run.epochs(6):
            list(run.train(enumerate(with_generator())))
            list(run.evaluate(with_generator()))
            sizes.append(len(repr(run._attempt.loop.loaders.state_dict())))

    attempt(tmp_path, script)
    assert sizes[-1] < 1.1 * sizes[1]
