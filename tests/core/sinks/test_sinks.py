import threading

import pytest

import traincore
from support.processes import wait_until
from support.recording import Sink
from traincore import Run, hookimpl
from traincore._sinks import dispatcher, queue, worker


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(worker, "FIRST_PAUSE", 0.01)


def log_steps(run, count):
    for x in run.train(range(count)):
        run.log({"x": x})


class Blocked(Sink):
    def __init__(self):
        super().__init__()
        self.entered, self.release = threading.Event(), threading.Event()

    @hookimpl
    def write_records(self, records):
        self.entered.set()
        self.release.wait()
        super().write_records(records)


class Down(Sink):
    def __init__(self, error=None):
        super().__init__()
        self.error, self.tries = error or ConnectionError("no route"), 0

    @hookimpl
    def write_records(self, records):
        self.tries += 1
        if self.error:
            raise self.error
        super().write_records(records)


def test_a_sink_gets_the_history_and_the_events_on_its_own_thread(tmp_path):
    sink = Sink()
    with Run(tmp_path / "a", plugins=[sink, "checkpoint"], hparams={"lr": 1}) as run:
        for x in run.train(range(3)):
            run.log({"x": x})
            if x == 1:
                wait_until(lambda: any(isinstance(e, traincore.Progress) for e in sink.events))
                run.alert("look")
                wait_until(lambda: any(isinstance(e, traincore.Alert) for e in sink.events))
    assert sink.records == traincore.history(run.folder)
    assert threading.current_thread() not in sink.threads
    kinds = [type(e).__name__ for e in sink.events if not isinstance(e, traincore.Progress)]
    assert kinds == ["PassStarted", "Alert", "PassEnded", "CheckpointSaved"]
    assert (sink.events[0].phase, sink.events[0].length) == ("train", 3)
    assert (sink.outcome, sink.outcome.checkpoint.step) == ("completed", 3)
    info = sink.info
    assert (info.run_id, info.name, info.hparams, info.resumed) == (run.id, "a", {"lr": 1}, False)
    assert info.folder.is_dir()


def test_ticks_alone_bring_records_to_a_sink_that_takes_no_events(tmp_path, monkeypatch):
    class Plain:
        @hookimpl
        def write_records(self, records):
            steps.extend(record.step for record in records if record.phase == "train")

    steps = []
    monkeypatch.setattr(dispatcher, "TICK", 0.01)
    monkeypatch.setattr(worker, "_FLUSH_INTERVAL", 3600)
    with Run(tmp_path, plugins=[Plain()]) as run:
        for x in run.train(range(5)):
            wait_until(lambda x=x: len(steps) == x)
            run.log({"x": x})
    assert steps == [1, 2, 3, 4, 5]


def test_a_hung_sink_holds_up_neither_training_nor_others_nor_a_checkpoint(tmp_path, caplog):
    hung, healthy = Blocked(), Sink()
    with Run(tmp_path, plugins=[hung, healthy, "checkpoint"], close_timeout=1) as run:
        run.log({"first": 0})
        assert hung.entered.wait(60)
        log_steps(run, 100)
        assert [checkpoint.step for checkpoint in run.checkpoints()] == [100]
        wait_until(lambda: len(healthy.records) == 102)
    assert healthy.outcome == "completed"
    assert "'Blocked' did not close by the deadline" in caplog.text
    assert "102 record(s) behind" in caplog.text
    hung.release.set()
    wait_until(lambda: hung.threads).copy().pop().join()
    assert (hung.numbers, hung.outcome) == ([1], None)


def test_a_failing_sink_is_reported_once_and_catches_up(tmp_path, caplog):
    sink = Down()
    with Run(tmp_path, plugins=[sink]) as run:
        log_steps(run, 50)
        wait_until(lambda: sink.tries >= 3)
        assert len(caplog.messages) == 1
        sink.error = None
    assert sink.numbers == list(range(1, 52))
    assert "time(s), last with ConnectionError: no route" in caplog.messages[1]


@pytest.mark.parametrize("error", [ValueError("bug"), SystemExit(3)])
def test_a_sink_that_always_fails_still_hears_the_outcome(error, tmp_path):
    sink = Down(error)
    with Run(tmp_path, plugins=[sink]) as run:
        log_steps(run, 3)
    assert (sink.outcome, sink.records) == ("completed", [])


def test_an_event_that_a_sink_cannot_take_does_not_block_its_records(tmp_path, caplog):
    class Choosy(Sink):
        @hookimpl
        def handle_event(self, event):
            raise ValueError

    sink = Choosy()
    with Run(tmp_path, plugins=[sink]) as run:
        run.alert("one")
        run.log({"x": 1})
        wait_until(lambda: sink.records)
    assert "missed 1 event(s)" in caplog.text


def test_a_service_that_is_down_at_the_start_is_retried(tmp_path):
    class Late(Sink):
        is_up = False

        @hookimpl
        def open_sink(self, info):
            if not self.is_up:
                raise ConnectionError

    sink = Late()
    with Run(tmp_path, plugins=[sink]) as run:
        log_steps(run, 3)
        sink.is_up = True
    assert sink.numbers == [1, 2, 3, 4]


def test_strict_raises_a_sinks_error(tmp_path):
    strict = Run(tmp_path, plugins=[Down()], strict=True)
    with pytest.raises(traincore.SinkError, match="no route"), strict as run:
        run.log({"x": 1})


def test_past_its_bound_a_queue_loses_only_media_and_counts_them(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(queue, "MAX_VALUES", 50)
    monkeypatch.setattr(queue, "MAX_MEDIA_BYTES", 10_000)
    slow, healthy = Blocked(), Sink()
    with Run(tmp_path, plugins=[slow, healthy]) as run:
        run.log({"first": 0})
        assert slow.entered.wait(60)
        for x in run.train(range(9000)):
            run.log({"x": x} | ({"t": traincore.Text("a")} if x % 300 == 0 else {}))
        wait_until(lambda: len(healthy.records) == 9002)
        slow.release.set()
    assert [dict(r.scalars) for r in slow.records] == [
        r.values for r in traincore.history(tmp_path)
    ]
    arrived = sum(len(record.media) for record in slow.records)
    assert 0 < arrived < 30
    assert f"'Blocked' lost {30 - arrived} media value(s)" in caplog.text


def attempt(folder, sinks, max_steps, save=True):
    with Run(folder, plugins={"checkpoint": {"every_steps": 4}, **sinks}) as run:
        for x in run.train(range(100)):
            run.log({"x": x})
            if run.step == max_steps:
                run.request_stop(save=save)


def test_a_sink_is_told_of_the_cut_and_sent_what_it_lacks(tmp_path):
    first, second, third, newcomer = Sink(), Sink(), Sink(), Sink()
    attempt(tmp_path, {"s": first}, 6, save=False)
    attempt(tmp_path, {"s": second}, 7, save=False)
    assert (second.info.cut, second.info.delivered, second.numbers) == (4, 4, [5, 6, 7])
    assert [record.step for record in second.info.history()] == [1, 2, 3, 4]
    attempt(tmp_path, {}, 9)
    attempt(tmp_path, {"s": third, "new": newcomer}, 10)
    assert (third.info.cut, third.info.delivered, third.numbers) == (9, 4, [5, 6, 7, 8, 9, 10])
    assert newcomer.records == traincore.history(tmp_path)


def test_a_sink_may_say_what_it_has(tmp_path):
    class Knows(Sink):
        @hookimpl
        def open_sink(self, info):
            return 2

    sink = Knows()
    attempt(tmp_path, {}, 4)
    attempt(tmp_path, {"s": sink}, 5)
    assert sink.numbers == [3, 4, 5]


def test_a_failure_reaches_sinks_with_its_traceback(tmp_path):
    sink = Sink()
    with pytest.raises(ZeroDivisionError), Run(tmp_path, plugins=[sink]):
        _ = 1 / 0
    assert (sink.outcome, sink.outcome.reason) == ("failed", "ZeroDivisionError: division by zero")
    assert "_ = 1 / 0" in sink.outcome.traceback


def test_no_thread_is_left(tmp_path, monkeypatch):
    def run_and_linger(thread, run=threading.Thread.run):
        run(thread)
        if thread.name == "traincore-checkpoint":  # as if it were slow to be scheduled
            checked.wait(0.2)

    checked = threading.Event()
    monkeypatch.setattr(threading.Thread, "run", run_and_linger)
    before = set(threading.enumerate())
    with Run(tmp_path, plugins=[Sink(), "checkpoint"]) as run:
        log_steps(run, 2)
    assert set(threading.enumerate()) <= before
    checked.set()


def test_a_sink_that_two_open_runs_share_is_named(tmp_path, caplog):
    sink = Sink()
    with Run(tmp_path / "a", plugins=[sink]), Run(tmp_path / "b", plugins={"own": sink}):
        (message,) = caplog.messages
    assert f"sink 'own' is the same object as in the open run {tmp_path / 'a'}" in message


def test_a_sink_may_serve_runs_in_turn_or_together_if_it_opens_nothing(tmp_path, caplog):
    class Stateless:
        @hookimpl
        def write_records(self, records):
            written.extend(records)

    sink, shared, written = Sink(), Stateless(), []
    with Run(tmp_path / "outer", plugins=[Sink(), shared]):
        for name in "ab":
            with Run(tmp_path / name, plugins=[sink, shared]) as run:
                run.log({"x": 1})
    assert len(sink.records) == len(written) == 2
    assert not caplog.messages
