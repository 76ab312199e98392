"""A run that has ended keeps nothing of the user's alive, once the `Run` itself is dropped.

Otherwise a sweep holds each trial's model until some garbage collection. If that happens in a
loader's forked worker, and frees a process group, the worker waits for threads that it never had.
"""

import pytest
import torch

import traincore
from support import freeing
from support.ranks import results, run_ranks

PLUGINS = {
    "console": {},
    "csv": {},
    "tensorboard": {},
    "checkpoint": {"every_steps": 1},
    "media": {},
    "monitor": {"every": 1},
}
SCORED = PLUGINS | {
    "checkpoint": {"monitor": "val/loss", "frozen": "share", "overlap": True},
    "early-stopping": {"monitor": "val/loss"},
}


@pytest.mark.parametrize(
    ("loop", "plugins"),
    [
        *((loop, PLUGINS) for loop in ("epochs", "own_loop", "crash", "fit", "dry_run")),
        ("fit_with_options", SCORED),
        ("epochs", []),
    ],
)
def test_the_state_and_the_loader_are_freed_without_a_collection(loop, plugins, tmp_path):
    assert freeing.left_behind(getattr(freeing, loop), tmp_path, plugins) == [[], []]


def test_and_so_is_a_ddp_wrapper_on_every_rank(tmp_path):
    ranks = run_ranks(2, freeing.left_behind_on_rank, freeing.epochs, tmp_path, PLUGINS)
    assert results(ranks) == [[[], []]] * 2


def test_a_view_of_the_state_outlasts_the_run(tmp_path):
    with traincore.Run(tmp_path, state={"first": {}}, plugins=[]) as run:
        view = run.state
        second = run.add_state("second", torch.ones(1))
    del run
    assert view == {"first": {}, "second": second}
