import gc
import itertools
import math
import sys
import time
import weakref

import pytest
import torch

import traincore
from support.recording import hook_log, rows
from support.training import Job, plain, train
from traincore import ConfigError, Run


def test_the_exact_order_of_hooks(tmp_path):
    calls = []
    log = hook_log(calls, lambda event, run: f"{event} {run.phase} {run.epoch}:{run.step}")
    with Run(tmp_path, plugins={"log": log, "checkpoint": {"background": False}}) as run:
        for _ in run.epochs(1):
            for _ in run.train("abc", accumulate=2):
                calls.append(f"BODY {run.batch}")
            for _ in run.evaluate("d"):
                calls.append(f"BODY {run.batch}")
    assert calls == [
        "run_start run 0:0",
        "epoch_start epoch 0:0",
        "step_start train 0:1",
        *("batch_start train 0:1", "BODY 0", "batch_end train 0:1"),
        *("batch_start train 0:1", "BODY 1", "batch_end train 0:1"),
        "step_end train 0:1",
        "step_start train 0:2",
        *("batch_start train 0:2", "BODY 2", "batch_end train 0:2"),
        "step_end train 0:2",
        "evaluation_start val 0:2",
        *("batch_start val 0:2", "BODY 0", "batch_end val 0:2"),
        "evaluation_finishing val 0:2",
        "evaluation_end val 0:2",
        "epoch_end epoch 0:2",
        "checkpoint_start run 0:2",
        "checkpoint_saved run 0:2",
        "run_end run 0:2",
    ]


def test_plugins_are_called_in_the_order_named_and_then_functions(tmp_path):
    calls = []
    plugins = [hook_log(calls, lambda event, run, n=name: (event, n)) for name in "ab"]
    with Run(tmp_path, plugins=plugins) as run:
        run.on("step_end")(lambda: calls.append(("step_end", "function")))
        list(run.train([0]))
    for event in ("run_start", "run_end"):
        assert [name for called, name in calls if called == event] == ["a", "b"]
    assert [name for called, name in calls if called == "step_end"] == ["a", "b", "function"]


@pytest.mark.parametrize("plugins", [[], None])
def test_the_weights_are_those_of_a_plain_loop(plugins, tmp_path):
    job = Job(plugins=plugins, baseline=True, evaluate_every=2, accumulate=2)
    assert train(tmp_path, job) == plain(job)


class Unsized:
    def __init__(self, items):
        self.items, self.fetched = items, 0

    def __iter__(self):
        for item in self.items:
            self.fetched += 1
            yield item


class ClaimsZero(Unsized):
    def __len__(self):
        return 0


class Sized(Unsized):
    def __len__(self):
        return len(self.items)


class Indexed:
    def __init__(self, items):
        self.items = items

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize("kind", [list, iter, Unsized, ClaimsZero, Indexed])
@pytest.mark.parametrize("plugins", [[], ["checkpoint"]])
def test_any_iterable_and_any_batch(kind, plugins, tmp_path):
    batches = [[{"data": torch.ones(2)}], {"x": 1}, (1, 2), None, object()]
    with Run(tmp_path, plugins=plugins) as run:
        for loop in (run.train, run.evaluate):
            assert list(map(id, loop(kind(batches)))) == list(map(id, batches))
    assert run.step == 5


def test_max_steps_ends_both_loops_over_an_endless_loader(tmp_path):
    loader = Unsized(itertools.count())
    with Run(tmp_path, plugins=[], max_steps=3) as run:
        seen = [(epoch, x, run.stopping) for epoch in run.epochs(5) for x in run.train(loader)]
        assert list(run.train(loader)) == []
        assert list(run.evaluate([7])) == [7]
    assert seen == [(0, 0, False), (0, 1, False), (0, 2, True)]
    assert (loader.fetched, run.outcome) == (3, "completed")


@pytest.mark.parametrize(
    ("kind", "length", "reads_ahead"),
    [(Sized, None, False), (Unsized, 5, False), (Unsized, None, True), (ClaimsZero, None, True)],
)
def test_accumulation_with_a_short_last_group(kind, length, reads_ahead, tmp_path, caplog):
    with Run(tmp_path, plugins=[]) as run:
        for epoch in run.epochs(2):
            loader = kind(range(5))
            seen = [
                (run.step - 2 * epoch, run.should_step, run.group_size, loader.fetched)
                for _ in run.train(loader, accumulate=3, length=length)
            ]
            groups = [(1, False, 3), (1, False, 3), (1, True, 3), (2, False, 2), (2, True, 2)]
            assert [each[:3] for each in seen] == groups
            assert [each[3] for each in seen] == (
                [3, 3, 3, 5, 5] if reads_ahead else [1, 2, 3, 4, 5]
            )
    assert sum("reorder random draws" in message for message in caplog.messages) == reads_ahead


@pytest.mark.parametrize("length", [3, 7])
def test_an_untrue_length_loses_no_batch(length, tmp_path, caplog):
    with Run(tmp_path, plugins=[]) as run:
        assert list(run.train(range(5), accumulate=2, length=length)) == [0, 1, 2, 3, 4]
    assert f"gave 5 batches, not {length}" in caplog.text


def test_passes_outside_epochs_count_as_epochs_and_an_epoch_may_hold_several(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        assert [(run.epoch, run.step) for _ in "12" for _ in run.train("x")] == [(0, 1), (1, 2)]
        for epoch in run.epochs(3):
            assert [(epoch, run.batch) for _ in "12" for _ in run.train("x")] == [(2, 0), (2, 0)]
    assert run.step == 4


def test_an_evaluation_inside_a_step_leaves_the_step_as_it_was(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for x in run.train([1.0, 2.0]):
            run.outputs["x"] = x
            run.log({"a": x})
            for y in run.evaluate([10.0, 20.0, 30.0], "probe"):
                assert (run.phase, run.outputs) == ("probe", {})
                run.log({"a": y})
            assert (run.phase, run.batch, run.outputs) == ("train", x - 1, {"x": x})
            run.log({"b": x})
    assert rows(tmp_path)[:2] == [(1, 0, "probe", {"a": 20}), (1, 0, "train", {"a": 1, "b": 1})]


def test_outputs_keep_no_graph_alive(tmp_path):
    seen = []
    with Run(tmp_path, plugins=[]) as run:
        run.on("batch_end")(lambda run: seen.append(weakref.ref(run.outputs["logits"])))
        for _ in run.train([0]):
            run.outputs["logits"] = torch.ones(2, requires_grad=True) * 2
            run.log({"loss": run.outputs["logits"].sum()})
        gc.collect()
        assert [reference() for reference in seen] == [None]


def test_break_is_no_boundary_and_loses_nothing_that_was_logged(tmp_path):
    calls = []
    with Run(tmp_path, plugins=[hook_log(calls), "checkpoint"]) as run:
        for _ in run.epochs(2):
            for x in run.train([1.0, 2.0]):
                run.log({"a": x})
                run.request_checkpoint()
                break
            for x in run.evaluate([3.0, 4.0]):
                run.log({"a": x})
                break
            assert (run.metrics["val/a"], run.phase) == (3, "epoch")
            break
    assert not {"step_end", "batch_end", "epoch_end", "checkpoint_start"} & set(calls)
    assert rows(tmp_path) == [
        (1, 0, p, {"a": a}) for p, a in [("train", 1), ("val", 3), ("epoch", 1)]
    ]
    assert run.outcome == "completed"


def test_an_exception_fires_no_hook_but_the_last(tmp_path):
    calls = []

    def fail():
        with Run(tmp_path, plugins=[hook_log(calls)]) as run:
            for _ in run.train([0]):
                for _ in run.evaluate([0]):
                    calls.clear()
                    raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert calls == ["run_end"]


def test_two_passes_at_once_are_refused(tmp_path):
    with Run(tmp_path, plugins=[]) as run, pytest.raises(ConfigError, match=r"run.train\(zip"):
        list(zip(run.train("ab"), run.train("cd"), strict=True))


@pytest.mark.parametrize(("save", "saved"), [(True, [2]), (False, [])])
def test_a_stop_acts_after_every_hook_of_its_boundary(save, saved, tmp_path):
    calls = []
    with Run(tmp_path, plugins={"checkpoint": {"every_steps": 2}}) as run:
        run.on("step_end", every=2)(lambda run: run.request_stop("enough", save=save))
        run.on("step_end")(lambda run: calls.append(run.step))
        for _ in run.epochs(3):
            list(run.train(range(5)))
            calls.append("rest of the epoch")
    assert calls == [1, 2, "rest of the epoch"]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == saved
    assert (run.outcome, run.outcome.reason) == ("stopped", "enough")


def test_a_save_can_be_cancelled_as_it_starts(tmp_path):
    with Run(tmp_path, plugins={"checkpoint": {"every_steps": 1}}) as run:
        run.on("checkpoint_start")(lambda run: run.step > 1 and run.cancel_checkpoint())
        list(run.train(range(3)))
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [1]


def test_functions_as_hooks(tmp_path):
    calls = []
    with Run(tmp_path, plugins=[]) as run:
        run.on("step_end", every=3)(lambda metrics: calls.append(dict(metrics)))
        run.on("epoch_end", every=2)(lambda run, extra="!": calls.append(f"{run.epoch}{extra}"))
        run.on("run_end")(lambda **arguments: calls.append(sorted(arguments)))
        with pytest.raises(ConfigError, match="Did you mean 'step_end'"):
            run.on("step_ends")(print)
        with pytest.raises(ConfigError, match=r"'trainer'.*run, metrics"):
            run.on("step_end")(lambda trainer: None)
        for _ in run.epochs(2):
            for x in run.train([1, 2]):
                run.log({"x": x})
    assert calls == [{"train/x": 1}, "1!", ["outcome", "run"]]


def test_a_later_call_comes_once_at_its_step_or_its_time(tmp_path, monkeypatch):
    real, skipped, calls = time.monotonic, [0], []
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    limits = {
        "past": {"at_step": 0},
        "step": {"at_step": 5},
        "time": {"after_seconds": 250},
        "step first": {"at_step": 2, "after_seconds": 350},
        "time first": {"at_step": 6, "after_seconds": 350},
        "never": {"at_step": 7, "after_seconds": math.inf},
    }
    with Run(tmp_path, plugins=[]) as run:
        for name, limit in limits.items():
            run.call_later(lambda name=name: calls.append((run.step, name)), **limit)
        for _ in run.epochs(2):
            for _ in run.train(range(6), accumulate=2):
                skipped[0] += 50
    assert calls == [(1, "past"), (2, "step first"), (3, "time"), (4, "time first"), (5, "step")]


def test_a_later_call_follows_the_hooks_and_is_part_of_its_step(tmp_path):
    def again():
        run.log({"twice": 2 * run.metrics["train/hook"]})
        run.call_later(again, at_step=run.step)

    with Run(tmp_path, plugins=["checkpoint"]) as run:
        run.call_later(again, at_step=2)
        run.call_later(run.request_stop, at_step=3)
        run.on("step_end")(lambda: run.log({"hook": run.step}))
        list(run.train(range(9)))
    logged = [dict(record.values) for record in traincore.history(tmp_path)]
    assert logged == [{"hook": 1}, {"hook": 2, "twice": 4}, {"hook": 3, "twice": 6}]
    assert (run.outcome, run.outcome.checkpoint.step) == ("stopped", 3)


@pytest.mark.parametrize(
    ("function", "limits", "message"),
    [
        (print, {}, "at_step, after_seconds or both"),
        (None, {"at_step": 1}, "takes a function"),
        (print, {"at_step": 1.5}, "at_step must be a whole number"),
        (print, {"after_seconds": math.nan}, "after_seconds must be a number of seconds"),
    ],
)
def test_a_later_call_that_makes_no_sense_is_refused(tmp_path, function, limits, message):
    with Run(tmp_path, plugins=[]) as run, pytest.raises(ConfigError, match=message):
        run.call_later(function, **limits)


def test_between_saves_a_step_enters_few_functions_and_none_of_a_plugin(tmp_path):
    """Each costs a real step microseconds. See docs/performance.md before adding one."""
    entered, loss = [], torch.ones(())
    with Run(tmp_path) as run:
        for step in run.train(range(4)):
            if step == 2:
                gc.collect()  # so that no finalizer runs meanwhile
                sys.setprofile(lambda frame, event, _: entered.append((event, frame.f_code)))
            elif step == 3:
                sys.setprofile(None)
            run.log({"loss": loss})
    assert [code.co_qualname for event, code in entered if event == "call"] == [
        "Run.log",
        "Recorder.log",
        "Loop.train",
        "Recorder.end_step",
        "RecordDispatcher.write",
        "LoaderPass.batches",
    ]


class Fails:
    def __init__(self, hook):
        def fail(run):
            raise RuntimeError(f"in {hook}")

        setattr(self, hook, traincore.hookimpl(fail))


def test_every_started_plugin_is_closed_and_the_users_exception_is_the_one_raised(tmp_path, caplog):
    calls = []
    with pytest.raises(KeyError), Run(tmp_path, plugins=[Fails("on_run_end"), hook_log(calls)]):
        raise KeyError
    assert calls == ["run_start", "run_end"]
    assert "in on_run_end" in caplog.text


def test_a_plugin_that_fails_to_start_closes_those_before_it(tmp_path):
    before, after = [], []
    plugins = [hook_log(before), Fails("on_run_start"), hook_log(after)]
    with pytest.raises(RuntimeError, match="in on_run_start"), Run(tmp_path, plugins=plugins):
        pass
    assert (before, after) == (["run_start", "run_end"], [])
    assert traincore.read_run(tmp_path).status == "failed"


def test_a_failure_in_closing_fails_the_run(tmp_path):
    with pytest.raises(RuntimeError), Run(tmp_path, plugins=[Fails("on_run_end")]):
        pass
    assert traincore.read_run(tmp_path).status == "failed"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.epochs(-1), "whole number"),
        (lambda run: run.train([], accumulate=0), "accumulate"),
        (lambda run: run.train(5), "must be iterable"),
        (lambda run: run.evaluate([], "train"), "cannot be named"),
        (lambda run: run.evaluate([], "a/b"), "cannot be named"),
        (lambda run: run.__enter__(), "entered once"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(call, message, tmp_path):
    with Run(tmp_path, plugins=[]) as run, pytest.raises(ConfigError, match=message):
        call(run)


def test_a_run_that_is_not_open_says_so(tmp_path):
    with pytest.raises(ConfigError, match="inside `with"):
        Run(tmp_path, plugins=[]).log({"a": 1})


def test_pluggys_wrappers_and_ordering_work_on_a_steps_hooks(tmp_path):
    calls = []

    class Around:
        @traincore.hookimpl(wrapper=True)
        def on_step_end(self):
            calls.append("before")
            yield
            calls.append("after")

    class First:
        @traincore.hookimpl(tryfirst=True)
        def on_step_start(self):
            calls.append("first")

    with Run(tmp_path, plugins=[hook_log(calls), Around(), First()]) as run:
        list(run.train([0]))
    assert calls[2:9] == [
        "first",
        "step_start",
        "batch_start",
        "batch_end",
        "before",
        "step_end",
        "after",
    ]
