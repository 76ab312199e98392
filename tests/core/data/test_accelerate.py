"""Loaders prepared by Accelerate, which count their passes and read one batch ahead."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import traincore
from support.loader_jobs import accelerated_histories
from support.ranks import results, run_ranks
from support.resuming import (
    assert_exact_everywhere,
    history_after,
    looping,
    numbers_in,
    warnings_in,
)
from support.training import Augmented, Stream


def accelerator(accumulate=1, **config):
    AcceleratorState._reset_state(reset_partial_state=True)  # as in a new process
    return Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulate,
        dataloader_config=DataLoaderConfiguration(**config),
    )


def prepared(config=(), data=lambda: Augmented(7), seed=None, **options):
    def make():
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        shuffle = not isinstance(data(), Stream)
        loader = DataLoader(data(), 2, shuffle=shuffle, generator=generator, **options)
        return accelerator(**dict(config)).prepare(loader)

    return make


def with_epoch(number):
    def top(loader, epoch):
        loader.set_epoch(number(epoch))
        return loader

    return top


SEEDABLE = {"use_seedable_sampler": True}
STATEFUL = {"use_stateful_dataloader": True}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SCRIPTS = {
    "shuffled": looping(prepared()),
    "no draws": looping(prepared(data=lambda: range(7))),
    "own generator": looping(prepared(seed=5)),
    "seedable": looping(prepared(SEEDABLE)),
    "seedable, set_epoch": looping(prepared(SEEDABLE), with_epoch(lambda epoch: 7 * epoch)),
    "seedable, left early": looping(prepared(SEEDABLE), break_at=2),
    "workers": looping(prepared(num_workers=2)),
    "persistent workers": looping(prepared(SEEDABLE, **PERSISTENT)),
    "persistent workers, left early": looping(prepared(**PERSISTENT), break_at=2),
    "dispatched stream": looping(prepared(data=lambda: Stream(7))),
    "dispatched": looping(prepared({"dispatch_batches": True} | SEEDABLE)),
    "stateful": looping(prepared(STATEFUL)),
    "stateful, seedable": looping(prepared(STATEFUL | SEEDABLE)),
    "stateful, workers": looping(prepared(STATEFUL, num_workers=1)),
    "prepared in each epoch": looping(list, lambda *_: prepared(SEEDABLE)()),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_prepared_loader_resumes_exactly_and_silently(name, tmp_path, caplog):
    assert_exact_everywhere(tmp_path, SCRIPTS[name], caplog)


def test_gradients_are_synced_at_the_same_batches(tmp_path, caplog):
    def script(run):
        own = accelerator(accumulate=2, **SEEDABLE)
        loader = own.prepare(DataLoader(Augmented(9), 2, shuffle=True))
        for _ in run.epochs(3):
            for batch in run.train(loader, accumulate=2):
                with own.accumulate():
                    assert own.sync_gradients == run.should_step
                    run.log({"batch": numbers_in(batch), "last": loader.end_of_dataloader})

    assert_exact_everywhere(tmp_path, script, caplog, like_plain_loop=False)


def test_a_save_that_is_due_between_two_syncs_waits_for_the_second(tmp_path, caplog):
    def script(run):
        own = accelerator(accumulate=2)
        for _ in run.train(own.prepare(DataLoader(range(6)))):
            with own.accumulate():
                run.log({"synced": own.sync_gradients})

    unbroken = history_after(tmp_path / "unbroken", script)
    assert history_after(tmp_path / "cut", script, 1) == unbroken
    assert not warnings_in(caplog)
    with traincore.Run(tmp_path / "all", plugins={"checkpoint": {"every_steps": 3}}) as run:
        script(run)
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [4, 6]


def test_a_last_step_between_two_syncs_is_saved_and_its_resume_is_told(tmp_path, caplog):
    for max_steps in (3, None):
        with traincore.Run(tmp_path, plugins=["checkpoint"], max_steps=max_steps) as run:
            own = accelerator(accumulate=2)
            for _ in run.train(own.prepare(DataLoader(range(6)))):
                with own.accumulate():
                    pass
    assert ["as accumulate=" in warning for warning in warnings_in(caplog)] == [True]


def test_two_processes(tmp_path):
    children = run_ranks(2, accelerated_histories, tmp_path)
    assert "traincore:" not in "".join(child.output for child in children)
    for unbroken, *resumed in results(children)[0]:
        assert resumed == [unbroken] * len(resumed)


def test_a_prepared_loader_for_evaluation(tmp_path, caplog):
    def script(run):
        held_out = prepared(SEEDABLE, num_workers=1, persistent_workers=True)()
        [run.log({"score": numbers_in(batch)}) for batch in run.evaluate(held_out)]
        for _ in run.epochs(3):
            [run.log({"batch": torch.rand(()).item()}) for _ in run.train("ab")]
            [run.log({"score": numbers_in(batch)}) for batch in run.evaluate(held_out)]

    assert_exact_everywhere(tmp_path, script, caplog)
