"""Loops that count steps, loops that the script owns, and loaders that it draws from by hand."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import traincore
from support.ranks import results, run_ranks
from support.recording import hook_log, rows
from support.scripts import INPUTS, Noisy, assert_exact, owned_steps_on_a_rank, start
from traincore import ConfigError, Run


def random_batch():
    return INPUTS[torch.randint(len(INPUTS), (4,))]


def counted(run, parts, steps=18):
    for index in run.steps(steps):
        parts.update(run, random_batch() * (1 + index % 3))
        if run.step % 4 == 0:
            parts.evaluate(run)
    parts.evaluate(run, "test")


def owned(run, parts, steps=18):
    parts.evaluate(run, "baseline")
    offset = torch.rand(())
    while run.step < steps:
        with run.train_step():
            parts.update(run, random_batch() + offset)
            if run.step % 4 == 0:
                parts.evaluate(run)
    parts.model.eval()
    parts.evaluate(run, "test")
    run.log({"sample": torch.rand(())})


def fetched_before_the_step(run, parts, steps=18):
    while run.step < steps:
        batch = random_batch()
        with run.train_step(batch):
            parts.update(run, batch)


def marked(run, parts, steps=18):
    offset = torch.rand(())
    with run.train_pass(steps):
        while run.step < steps:
            batch = random_batch() + offset
            with run.train_step(batch):
                parts.update(run, batch)
    with run.evaluation("test"):
        run.log({"loss": parts.loss(INPUTS)})


def cycling(run, parts, steps=18):
    batches = run.add_loader("data", parts.loader, cycle=True)
    for _ in run.steps(steps):
        parts.update(run, next(batches))


def restarted_by_hand(run, parts, steps=18):
    loader = run.add_loader("data", parts.loader)
    batches = iter(loader)
    offset = torch.rand(())
    while run.step < steps:
        try:
            batch = next(batches)
        except StopIteration:
            batch = next(batches := iter(loader))
        with run.train_step(batch):
            parts.update(run, batch + offset)


def looped_over(run, parts, steps=18):
    loader = run.add_loader("data", parts.loader)
    while run.step < steps:
        for batch in loader:
            with run.train_step():
                parts.update(run, batch)
            if run.step == steps:
                break


def second_loader(run, parts, steps=18):
    def cycle(loader):
        while True:
            yield from loader

    extra = cycle(run.add_loader("extra", DataLoader(Noisy(), 5, shuffle=True)))
    for _ in run.epochs(steps // 6):
        for index, batch in run.train(parts.loader, enumerate=True):
            parts.update(run, torch.cat([batch * index, next(extra)]))


def second_loader_in_each_epoch(run, parts, steps=18):
    loader = run.add_loader("extra", DataLoader(Noisy(), 2, shuffle=True))
    for _ in run.epochs(steps // 6):
        extra = iter(loader)
        for batch in run.train(parts.loader):
            parts.update(run, torch.cat([batch, next(extra)]))


def second_loader_that_is_replayed(run, parts, steps=18):
    class Shuffled:
        def __iter__(self):
            return (INPUTS[rows] for _ in [0] for rows in torch.randperm(24).split(3))

    loader = run.add_loader("extra", Shuffled())
    for _ in run.epochs(steps // 6):
        extra = iter(loader)
        for batch in run.train(parts.loader):
            parts.update(run, torch.cat([batch, next(extra)]))


def all_owned(run, parts, steps=18):
    loader = run.add_loader("data", parts.loader)
    scheduler = run.add_state("lr", torch.optim.lr_scheduler.StepLR(parts.optimizer, 1, 0.5))
    while run.finished_epochs < steps // 6:
        with run.train_epoch(steps // 6) as epoch:
            offset = torch.rand(()) * epoch
            with run.train_pass(len(loader)):
                for batch in loader:
                    with run.train_step(batch):
                        parts.update(run, batch + offset)
            with run.evaluation():
                run.log({"loss": parts.loss(INPUTS)})
            scheduler.step()


def owned_steps_in_epochs(run, parts, steps=18):
    for epoch in run.epochs(steps // 6):
        while run.step < 6 * (epoch + 1):
            with run.train_step():
                parts.update(run, random_batch())
        run.log({"last": run.step})


SHAPES = [
    *(counted, owned, fetched_before_the_step, marked, cycling, restarted_by_hand, looped_over),
    *(second_loader, second_loader_in_each_epoch, all_owned, owned_steps_in_epochs),
    second_loader_that_is_replayed,
]


@pytest.mark.parametrize("crashes", [(11,), (5, 14), (7, 18)])
@pytest.mark.parametrize("script", SHAPES)
def test_every_shape_resumes_exactly(script, crashes, tmp_path):
    assert assert_exact(tmp_path, script, *crashes).outcome.resume_check == "verified"


@pytest.mark.parametrize("script", SHAPES)
def test_a_finished_run_trains_no_more_until_it_is_asked_for_more_steps(script, tmp_path):
    first = start(tmp_path / "run", partial(script, steps=6))
    again = start(tmp_path / "run", partial(script, steps=6))
    assert (again.weights, again.warnings) == (first.weights, [])
    assert [row[:3] for row in again.history] == [row[:3] for row in first.history]
    longer = start(tmp_path / "run", script)
    assert longer.warnings == []
    assert longer.same_as(start(tmp_path / "unbroken", script))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_added_loader_draws_as_it_does_without_a_run(workers, tmp_path):
    def batches(loader):
        torch.manual_seed(0)
        return [(b.tolist(), torch.rand(()).item()) for _ in range(2) for b in loader]

    loader = DataLoader(Noisy(), 8, shuffle=True, num_workers=workers)
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        added = run.add_loader("data", loader)
        assert (batches(added), len(added), added.batch_size) == (batches(loader), 3, 8)


def test_an_added_loaders_workers_go_on_where_they_were(tmp_path):
    def script(run, parts):
        parts.loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
        cycling(run, parts)

    assert_exact(tmp_path, script, 10)


def test_a_resume_of_counted_steps_yields_only_the_rest_at_any_depth(tmp_path):
    count = 10**15
    with Run(tmp_path, plugins=["checkpoint"], max_steps=3) as run:
        assert list(run.steps(count)) == [0, 1, 2]
    with Run(tmp_path, plugins=["checkpoint"], max_steps=5) as run:
        assert (run.step, list(run.steps(count))) == (3, [3, 4])


def test_an_owned_step_fires_the_hooks_of_a_yielded_one(tmp_path):
    yielded, entered = [], []
    with Run(tmp_path / "a", plugins=[hook_log(yielded)]) as run:
        list(run.train("ab"))
    with Run(tmp_path / "b", plugins=[hook_log(entered)]) as run:
        while run.step < 2:
            with run.train_step():
                pass
    assert entered == yielded


def test_a_stop_ends_a_loop_that_does_not_look_for_it(tmp_path):
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        for _ in itertools.count():
            with run.train_step():
                if run.step == 3:
                    run.request_stop("enough")
    assert (run.outcome, run.outcome.checkpoint.step) == ("stopped", 3)


def test_max_steps_ends_a_loop_of_owned_epochs(tmp_path):
    with Run(tmp_path, plugins=["checkpoint"], max_steps=3) as run:
        while run.finished_epochs < 9:
            with run.train_epoch(9):
                list(run.train("ab"))
    assert (run.outcome, run.outcome.checkpoint.step) == ("completed", 3)


def test_an_error_that_the_script_catches_does_not_end_the_pass(tmp_path):
    with Run(tmp_path, plugins=["checkpoint"]) as run:
        while run.step < 3:
            try:
                with run.train_step():
                    run.log({"x": 1 / (run.step - 2)})
            except ZeroDivisionError:
                continue
    assert [row[:3] for row in rows(tmp_path)] == [
        (1, 0, "train"),
        (3, 0, "train"),
        (3, 0, "epoch"),
    ]


def test_a_step_loop_may_be_followed_by_other_loops(tmp_path):
    def script(run, parts):
        while run.step < 4:
            with run.train_step():
                parts.update(run, random_batch())
        for batch in run.train(parts.loader):
            parts.update(run, batch)

    assert_exact(tmp_path, script, 6, 10)


def test_an_evaluation_between_steps_that_a_resume_would_skip_is_named(tmp_path):
    def script(run, parts):
        while run.step < 9:
            with run.train_step():
                parts.update(run, random_batch())
            if run.step % 4 == 0:
                parts.evaluate(run)

    [warning] = start(tmp_path, script).warnings
    assert "after step 4 was saved" in warning


def test_a_step_inside_a_step_is_refused(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        with run.train_step(), pytest.raises(ConfigError, match="inside another step"):
            run.train_step().__enter__()
        for _ in run.train([0]):
            with pytest.raises(ConfigError, match="a step already"):
                run.train_step().__enter__()


def test_a_loader_is_added_once_and_cannot_cycle_if_it_is_empty(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        with pytest.raises(ConfigError, match="no batches"):
            next(run.add_loader("data", [], cycle=True))
        with pytest.raises(ConfigError, match="added already"):
            run.add_loader("data", [])
        assert list(run.add_loader("data", [1], replace=True)) == [1]


def test_a_finished_pass_that_has_grown_says_why_it_does_not_train(tmp_path, caplog):
    for length in (3, 3, 5):
        assert not caplog.text
        with Run(tmp_path, plugins=["checkpoint"]) as run:
            list(run.train(range(length)))
    assert "had 3 batches and now has 5" in caplog.text


def test_owned_steps_on_two_ranks(tmp_path):
    for steps in (3, 7):
        resumed = results(run_ranks(2, owned_steps_on_a_rank, tmp_path / "resumed", steps))
    assert resumed == results(run_ranks(2, owned_steps_on_a_rank, tmp_path / "unbroken", 7))
    assert rows(tmp_path / "resumed") == rows(tmp_path / "unbroken")
    assert traincore.load(tmp_path / "resumed").step == 7


def test_a_pass_left_for_a_stop_that_came_between_steps_stays_unfinished(tmp_path):
    def train(stop_after=None):
        seen = []
        with Run(tmp_path, plugins=["checkpoint"]) as run:
            loader = run.add_loader("train", range(4))
            for _ in run.epochs(1):
                with run.train_pass():
                    batches = iter(loader)
                    while not run.stopping and (batch := next(batches, None)) is not None:
                        with run.train_step(batch):
                            seen.append(batch)
                        if batch == stop_after:
                            run.request_stop()
        return seen

    assert (train(stop_after=1), train()) == ([0, 1], [2, 3])


def test_an_evaluations_marked_batches_reach_the_hooks(tmp_path):
    seen = []
    with Run(tmp_path, plugins=[]) as run:
        run.on("batch_end")(lambda batch: seen.append((run.phase, run.batch, batch)))
        with run.evaluation("test"):
            for batch in "ab":
                with run.evaluation_batch(batch):
                    pass
        with pytest.raises(ConfigError, match="must stand inside"):
            run.evaluation_batch()
    assert seen == [("test", 0, "a"), ("test", 1, "b")]
