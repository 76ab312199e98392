"""What the csv sink makes of each file that it can find.

The sink is driven by hand over a real journal, so that a test can stop it between any two calls.
"""

import io
import itertools
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import traincore
from traincore._history.lineage import latest_attempt, lineage
from traincore._history.writer import JournalWriter
from traincore_csv import Csv, _formatter, _sink
from traincore_csv._file import CsvFile


class Attempt:
    """One start of a run, which keeps the first `cut` records."""

    def __init__(self, folder, cut=0, *, sink=True):
        self.number = latest_attempt(folder) + 1
        self.journal = JournalWriter(folder, self.number, lineage(folder, self.number - 1, cut))
        self.last = cut
        self.sink = Csv() if sink else mock.Mock(open_sink=lambda info: cut)
        info = traincore.SinkInfo(
            run_id="id", run_folder=folder, folder=folder / "own", attempt=self.number, cut=cut
        )
        self.had = self.sink.open_sink(info)
        if missed := list(info.history(after=self.had)):
            self.sink.write_records(missed)

    def record(self, *batch):
        records = [
            traincore.Record(n, n, 0, self.number + n / 1024, "train", values)
            for n, values in enumerate(batch, start=self.last + 1)
        ]
        self.journal.append(records)
        self.last += len(records)
        return records

    def log(self, *batch):
        self.sink.write_records(self.record(*batch))
        return self

    def kill(self):
        self.journal.close()

    def close(self):
        self.sink.close_sink()
        self.journal.close()


def expected(folder):
    records = traincore.history(folder)
    names = list(dict.fromkeys(name for record in records for name in record.values))
    rows = [
        [r.step, r.epoch, r.time, r.phase, *(r.values.get(n, "") for n in names)] for r in records
    ]
    header = ["step", "epoch", "time", "phase", *names]
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows]).encode()


def kept(folder):
    return {file.name: file.read_bytes() for file in folder.glob("metrics.?*.csv")}


def assert_recovered(folder, keeping=None):
    assert (folder / "metrics.csv").read_bytes() == expected(folder)
    assert kept(folder) == ({} if keeping is None else {"metrics.edited-1.csv": keeping})


ROWS = [{"loss": 0.5}, {"loss": 0.25}, {"loss": 0.125, "güte": 1}, {"late": 7}, {"loss": 1.5}]


@pytest.mark.parametrize("noted", [True, False])
@pytest.mark.slow
def test_a_file_cut_at_any_byte_is_a_crash(tmp_path, noted):
    first = tmp_path / "first"
    first.mkdir()
    attempt = Attempt(first).log(*ROWS[:4])
    attempt.log(ROWS[4]).close() if noted else attempt.log(ROWS[4]).kill()
    whole = (first / "metrics.csv").read_bytes()
    for size in range(len(whole) + 1):
        folder = shutil.copytree(first, tmp_path / str(size))
        (folder / "metrics.csv").write_bytes(whole[:size] + b"\0" * (size % 3))
        Attempt(folder, cut=3).log({"other": 2}).close()
        assert_recovered(folder)


def test_a_torn_row_that_the_journal_lost_too_is_a_crash(tmp_path):
    Attempt(tmp_path).log(*ROWS).close()
    with (tmp_path / "metrics.csv").open("ab") as file:
        file.write(b"6,0,17.2,tra")
    Attempt(tmp_path, cut=5).close()
    assert_recovered(tmp_path)


@pytest.mark.parametrize("lost", ["metrics.csv", "own/receipt.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_file_is_rebuilt_without_a_word(tmp_path, caplog, lost, damage):
    Attempt(tmp_path).log(*ROWS).close()
    damage(tmp_path / lost)
    Attempt(tmp_path, cut=4).close()
    assert_recovered(tmp_path)
    assert not caplog.text


def test_rows_superseded_while_the_plugin_was_off_are_replaced(tmp_path):
    Attempt(tmp_path).log(*ROWS).close()
    Attempt(tmp_path, cut=1, sink=False).log(*ROWS).close()
    Attempt(tmp_path, cut=4).close()
    assert_recovered(tmp_path)


class Killed(BaseException):
    pass


@contextmanager
def killed_at(moment):
    """Die just before the sink's nth rename, which is how the file and its saved state change."""
    renames, replace = itertools.count(), Path.replace

    def dying_replace(source, target):
        if target.suffix != ".journal" and next(renames) == moment:
            raise Killed
        return replace(source, target)

    with mock.patch.object(Path, "replace", dying_replace):
        yield


batches = st.lists(
    st.dictionaries(st.sampled_from("abcde"), st.integers(0, 9)), min_size=1, max_size=3
)
lives = st.tuples(
    st.integers(0, 5), st.lists(st.tuples(batches, st.booleans()), max_size=4), st.integers(0, 9)
)


@given(st.lists(lives, max_size=4))
def test_kills_at_any_moment_lose_no_row_and_leave_a_whole_file(lives):
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync"):
        folder, length = Path(name), 0
        for lost, rounds, moment in lives:
            with pytest.raises(Killed), killed_at(moment):  # noqa: PT012
                attempt = Attempt(folder, cut=max(length - lost, 0))
                for batch, flushed in rounds:
                    attempt.log(*batch)
                    if flushed:
                        attempt.sink.flush_sink()
                    assert_recovered(folder)
                raise Killed
            length = len(traincore.history(folder))
        Attempt(folder, cut=length).close()
        assert_recovered(folder)


def saved_again(**options):
    return lambda data: pd.read_csv(io.BytesIO(data)).to_csv(index=False, **options).encode()


EDITS = {
    "German spreadsheet": saved_again(sep=";", decimal=",", lineterminator="\r\n"),
    "rounded": saved_again(float_format="%.2f"),
    "quoted": saved_again(quoting=1),
    "last column deleted": saved_again(columns=["step", "epoch", "time", "phase", "loss", "güte"]),
    "UTF-16 with tabs": lambda data: data.decode().replace(",", "\t").encode("utf-16"),
    "Windows code page": lambda data: data.decode().encode("cp1252"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "old Mac line ends": lambda data: data.replace(b"\n", b"\r"),
    "one digit": lambda data: data.replace(b"0.25", b"0.26"),
    "last row, with no line end": lambda data: data.replace(b"1.5,,\n", b"1.6,,"),
    "column renamed": lambda data: data.replace(b"loss", b"Loss"),
    "empty column added": lambda data: data.replace(b"\n", b",\n").replace(b"late,", b"late,notes"),
    "row deleted": lambda data: b"".join(data.splitlines(True)[:2] + data.splitlines(True)[3:]),
    "row added": lambda data: data + b"6,0,7.0,train,0.1,,\n",
    "note added": lambda data: data + b"3 runs diverged here",
    "no table at all": lambda data: b"PK\3\4\xff",
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("when", ["between attempts", "after a kill", "during the run"])
def test_a_changed_file_is_kept_beside_the_new_one(tmp_path, caplog, edit, when):
    file = tmp_path / "metrics.csv"
    attempt = Attempt(tmp_path).log(*ROWS)
    if when != "during the run":
        attempt.close() if when == "between attempts" else attempt.kill()
    file.write_bytes(edited := edit(file.read_bytes()))
    if when != "during the run":
        attempt = Attempt(tmp_path, cut=3)
    attempt.log({"loss": 3.0}).close()

    assert_recovered(tmp_path, keeping=edited)
    assert caplog.text.count("kept as metrics.edited-1.csv") == 1


def test_a_kept_file_never_overwrites_another(tmp_path):
    (tmp_path / "metrics.csv").write_bytes(b"from another tool")
    attempt = Attempt(tmp_path).log(*ROWS)
    (tmp_path / "metrics.csv").write_bytes(b"mine")
    attempt.close()
    assert kept(tmp_path) == {
        "metrics.edited-1.csv": b"from another tool",
        "metrics.edited-2.csv": b"mine",
    }


def test_a_file_that_was_only_touched_stays_and_a_deleted_one_comes_back(tmp_path):
    file = tmp_path / "metrics.csv"
    attempt = Attempt(tmp_path).log(*ROWS)
    shutil.copy(file, tmp_path / "copy").replace(file)
    attempt.log({"loss": 1.0})
    assert_recovered(tmp_path)
    file.unlink()
    attempt.sink.flush_sink()
    assert_recovered(tmp_path)
    attempt.close()


@contextmanager
def disk_full_at(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["loss", "a_new_column"])
def test_a_failed_write_leaves_the_file_whole_and_can_be_repeated(tmp_path, name):
    attempt = Attempt(tmp_path).log(*ROWS)
    before = (tmp_path / "metrics.csv").read_bytes()
    records = attempt.record({name: 1.0}, {name: 2.0})
    with pytest.raises(OSError, match="too large"), disk_full_at(len(before) + 5):
        attempt.sink.write_records(records)
    assert (tmp_path / "metrics.csv").read_bytes() == before
    attempt.sink.write_records(records)
    attempt.close()
    assert_recovered(tmp_path)


@pytest.mark.slow
def test_a_thousand_names_one_by_one_share_copies_of_the_file(tmp_path, monkeypatch):
    copied, rewrite, clock = [], CsvFile.rewrite, mock.Mock(now=0.0)

    def slow_rewrite(file, *arguments):
        rewrite(file, *arguments)
        copied.append(file.state.size)
        clock.now += file.state.size / 1e8

    monkeypatch.setattr(CsvFile, "rewrite", slow_rewrite)
    monkeypatch.setattr(_sink, "time", mock.Mock(monotonic=lambda: clock.now))
    attempt = Attempt(tmp_path).log(*[{"loss": 0.5}] * 5000)
    for index in range(1000):
        clock.now += 0.001
        attempt.log({f"metric{index}": index})
    clock.now += 1
    attempt.sink.flush_sink()

    assert_recovered(tmp_path)
    assert sum(size > 2**20 for size in copied) < 10
    attempt.close()


@pytest.mark.slow
def test_a_resume_does_not_format_the_old_rows_again(tmp_path, monkeypatch):
    # With a real clock, a slow disk makes the sink put off the new column and the rows after it.
    monkeypatch.setattr(_sink, "time", mock.Mock(monotonic=lambda: 0.0))
    attempt = Attempt(tmp_path).log(*[{"loss": 0.5}] * 60_000).log({"superseded": 1})
    attempt.log(*[{"loss": 0.5}] * 20_000).sink.flush_sink()
    attempt.log({"loss": 1.0}).kill()
    with mock.patch.object(
        _formatter.CsvFormatter, "rows", autospec=True, side_effect=_formatter.CsvFormatter.rows
    ) as rows:
        attempt = Attempt(tmp_path, cut=59_000)
    attempt.close()

    assert (attempt.had, sum(len(call.args[1]) for call in rows.mock_calls)) == (59_000, 2)
    assert_recovered(tmp_path)
