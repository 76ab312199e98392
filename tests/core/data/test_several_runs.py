"""Runs in one process leave each other's loaders alone."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader

from traincore import Run

SAVING = {"checkpoint": {"every_steps": 1}}


def persistent(size):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(
        range(size), 2, True, num_workers=1, persistent_workers=True, generator=generator
    )


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.parametrize("call", [lambda function: function(), in_a_thread])
@pytest.mark.parametrize("outer_loop", [Run.train, Run.evaluate])
def test_a_run_that_starts_resumes_and_ends_inside_anothers_pass(
    outer_loop, call, tmp_path, caplog
):
    loader, seen, inner_steps = persistent(12), [], []

    def inner_run():
        own = persistent(4)

        def batches():  # it refers to the outer loader, and does not iterate it
            for batch in own:
                yield batch + len(loader)

        with Run(tmp_path / "inner", plugins=SAVING, max_steps=len(inner_steps) + 1) as inner:
            for _ in inner.epochs(9):
                inner_steps.extend(inner.step for _ in inner.train(batches()))

    with Run(tmp_path / "outer", plugins=SAVING) as outer:
        for batch in outer_loop(outer, loader):
            seen.append(batch.tolist())
            call(inner_run)
        seen += [batch.tolist() for batch in outer_loop(outer, loader)]
    alone = persistent(12)
    assert seen == [batch.tolist() for _ in range(2) for batch in alone]
    assert inner_steps == [1, 2, 3, 4, 5, 6]
    assert not [record for record in caplog.records if record.name == "traincore"]
