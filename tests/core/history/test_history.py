import errno
import json
import os
import random
import threading
from itertools import islice
from unittest import mock

import pytest

import traincore
from support.processes import wait_until
from support.recording import Sink, rows
from traincore import HistoryError, Run
from traincore._history import frames
from traincore._history.writer import JournalWriter
from traincore._sinks import dispatcher


def write_run(folder, steps=6, stop_at=None):
    with Run(folder, plugins={"checkpoint": {"every_steps": 2}}) as run:
        for x in run.train(range(steps)):
            run.log({"x": x, "é,\n": x / 3})
            if run.step == stop_at:
                run.request_stop(save=False)


def test_it_can_be_read_during_the_run(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        run.log({"x": 1})
        assert wait_until(lambda: rows(tmp_path)) == [(0, 0, "run", {"x": 1})]


def test_a_resume_cuts_by_record_and_keeps_what_it_cut(tmp_path):
    def script(value, max_steps):
        with Run(tmp_path, plugins=["checkpoint"], max_steps=max_steps) as run:
            for _ in run.epochs(1):
                for _ in run.train("ab"):
                    run.log({"x": value})
                for _ in run.evaluate("c"):
                    run.log({"x": value})

    script(1, max_steps=2)
    script(2, max_steps=None)
    now = [(phase, values["x"]) for _, _, phase, values in rows(tmp_path)]
    assert now == [("train", 1), ("train", 1), ("val", 2), ("epoch", 1)]
    assert traincore.history(tmp_path, attempt=1)[-1].values == {"x": 1}
    assert [r.number for r in traincore.iter_history(tmp_path, after=1, until=3)] == [2, 3]


def test_a_range_of_a_long_journal_is_found_without_reading_up_to_it(tmp_path, monkeypatch):
    journal, chance, records = JournalWriter(tmp_path, 1, []), random.Random(0), []
    while len(records) < 50_000:
        count = chance.choice([1, 1, 1, 2, 5, 1000 if chance.random() < 0.01 else 3])
        numbers = range(len(records) + 1, len(records) + 1 + count)
        records += [traincore.Record(n, n, 0, 0.0, "train", {"x": n / 3}) for n in numbers]
        journal.append(records[-count:])
    journal.close()
    monkeypatch.setattr(frames, "FrameHeader", heads := mock.Mock(wraps=frames.FrameHeader))
    for after in [0, len(records) - 1, len(records), *chance.sample(range(len(records)), 20)]:
        heads.reset_mock()
        found = traincore.iter_history(tmp_path, after=after, until=after + 3)
        assert list(found) == records[after : after + 3]
        assert heads.call_count < 700  # of many thousands


def test_logs_without_a_checkpoint_start_again_and_stay_readable(tmp_path, caplog):
    write_run(tmp_path, stop_at=1)
    old = traincore.history(tmp_path)
    write_run(tmp_path)
    assert "starts again from step 1" in caplog.text
    assert [record.step for record in traincore.history(tmp_path)] == [1, 2, 3, 4, 5, 6, 6]
    assert traincore.history(tmp_path, attempt=1) == old != []


def test_a_run_without_its_store_does_not_cost_the_checkpoints_their_history(tmp_path, monkeypatch):
    write_run(tmp_path / "run", stop_at=5)
    with monkeypatch.context() as patch:
        patch.setenv("TRAINCORE_DISABLE", "checkpoint")
        write_run(tmp_path / "run", steps=1)
    write_run(tmp_path / "run")
    write_run(tmp_path / "unbroken")
    assert rows(tmp_path / "run") == rows(tmp_path / "unbroken")


def test_a_tail_torn_at_any_byte_gives_a_prefix(tmp_path, caplog):
    write_run(tmp_path)
    (file,) = (tmp_path / "history").iterdir()
    whole, data, lengths = traincore.history(tmp_path), file.read_bytes(), set()
    for size in range(data.index(b"\n") + 1, len(data)):
        file.write_bytes(data[:size])
        read = traincore.history(tmp_path)
        assert read == whole[: len(read)]
        lengths.add(len(read))
    assert {0, 2, 4, 6} <= lengths
    assert not caplog.messages


def test_a_frame_that_is_still_being_written_is_not_reported_as_lost(tmp_path, monkeypatch, caplog):
    write_run(tmp_path)
    (file,) = (tmp_path / "history").iterdir()
    whole, data, decode = traincore.history(tmp_path), file.read_bytes(), frames.decode

    def decode_and_let_the_writer_finish(*arguments):
        if (records := decode(*arguments)) is None:
            with file.open("ab") as writer:
                writer.write(data[file.stat().st_size :])
        return records

    monkeypatch.setattr(frames, "decode", decode_and_let_the_writer_finish)
    for size in range(data.index(b"\n") + 1, len(data)):
        file.write_bytes(data[:size])
        read = traincore.history(tmp_path)
        assert read == whole[: len(read)]
    assert not caplog.messages


def test_a_reader_ends_though_the_writer_stays_ahead_of_it(tmp_path):
    journal, read = JournalWriter(tmp_path, 1, []), []

    def append(number):
        journal.append([traincore.Record(number, number, 0, 0.0, "train", {"x": 1})])

    append(1)
    for record in islice(traincore.iter_history(tmp_path), 5):
        read.append(record.number)
        append(record.number + 1)
    journal.close()
    assert read == [1]


def test_damage_costs_only_its_frame_and_is_reported(tmp_path, caplog):
    write_run(tmp_path)
    (file,) = (tmp_path / "history").iterdir()
    whole, data = traincore.history(tmp_path), bytearray(file.read_bytes())
    data[data.index(b"\n") + 3] ^= 1
    file.write_bytes(data)
    read = traincore.history(tmp_path)
    assert read in (whole[1:], whole[2:])
    assert f"records 1 to {read[0].number - 1} are missing" in caplog.text


def test_mangled_bytes_give_true_records_or_our_own_error(tmp_path):
    write_run(tmp_path, stop_at=5)
    write_run(tmp_path)
    whole, chance, refusals = traincore.history(tmp_path), random.Random(0), 0
    for file in sorted((tmp_path / "history").iterdir()):
        data = file.read_bytes()
        for _ in range(300):
            at = chance.randrange(len(data))
            file.write_bytes(
                data[:at] + chance.randbytes(chance.randrange(9)) + data[at + chance.randrange(9) :]
            )
            try:
                assert all(record in whole for record in traincore.history(tmp_path))
            except HistoryError:
                refusals += 1
        file.write_bytes(data)
    assert 0 < refusals < 300


@pytest.mark.parametrize("name", ["run.json", "history/attempt-0001.journal"])
def test_a_newer_format_is_refused_by_name(name, tmp_path):
    write_run(tmp_path)
    file = tmp_path / name
    file.write_bytes(file.read_bytes().replace(b'"format_version": 1', b'"format_version": 2'))
    with pytest.raises(HistoryError, match=r"format version 2.*Upgrade"):
        write_run(tmp_path)
    assert len(json.loads((tmp_path / "run.json").read_text())["attempts"]) == 1


@pytest.mark.parametrize("name", ["run.json", "history/attempt-0001.journal"])
def test_a_lost_file_does_not_prevent_a_resume(name, tmp_path):
    write_run(tmp_path, stop_at=5)
    run_id = traincore.read_run(tmp_path).id
    (tmp_path / name).unlink()
    write_run(tmp_path)
    assert traincore.read_run(tmp_path).id == run_id
    assert traincore.read_run(tmp_path).attempts[-1]["resumed_from"].endswith("step-00000004")
    assert [record.step for record in traincore.history(tmp_path)][-3:] == [5, 6, 6]


def test_a_journal_that_cannot_be_written_fails_the_run_and_commits_nothing(tmp_path, monkeypatch):
    fsync, sink = os.fsync, Sink()

    def full_disk(descriptor):
        if threading.current_thread().name == "traincore-history":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_disk)
    failing = Run(tmp_path, plugins={"checkpoint": {"every_steps": 1}, "sink": sink})
    with pytest.raises(HistoryError, match=r"attempt-0001\.journal.*No space"), failing as run:
        list(run.train(range(5)))
    assert not list(tmp_path.glob("checkpoints/*"))
    assert sink.outcome == traincore.read_run(tmp_path).status == "failed"


@pytest.mark.parametrize("background", [True, False])
def test_a_commit_syncs_the_records_without_waiting_for_a_tick(tmp_path, monkeypatch, background):
    sync, synced = JournalWriter.sync, []

    def note(journal):
        sync(journal)
        synced.append(len(traincore.history(tmp_path)))

    monkeypatch.setattr(JournalWriter, "sync", note)
    monkeypatch.setattr(dispatcher, "TICK", 3600)
    options = {"every_steps": 2, "background": background}
    with Run(tmp_path, plugins={"checkpoint": options}) as run:
        for x in run.train(range(5)):
            run.log({"x": x})
            if saved := run.checkpoints():
                assert synced[-1] == saved[-1].step
        assert len(saved) == 2
        assert not (tmp_path / ".step").exists()  # the heartbeat is a tick's work


def test_ticks_come_though_the_thread_is_woken_all_the_time(tmp_path):
    with Run(tmp_path, plugins=[]) as run:
        for _ in run.train(range(2)):
            wait_until(lambda: run.alert("awake") or (tmp_path / ".step").exists())


def test_a_folder_that_is_no_run_is_named(tmp_path):
    for read in (traincore.history, traincore.read_run):
        with pytest.raises(traincore.ConfigError, match=f"{tmp_path} is not a run's folder"):
            read(tmp_path)
