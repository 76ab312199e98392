"""The console on a real terminal, into real pipes, and in a real notebook kernel."""

import io
import os
import pty
import re
import subprocess
import sys
import termios

import nbformat
import pyte
import pytest
from nbclient import NotebookClient

import traincore
from support.processes import wait_until

pytestmark = pytest.mark.timeout(120)

# Each pass goes on until the test, having seen its bar, makes a file.
WATCHED = """
import multiprocessing, sys, threading, time
from pathlib import Path
import traincore

def until(name):
    while not Path(name).exists():
        time.sleep(0.01)
        yield

with traincore.Run("run", plugins=["console"], strict=True) as run:
    for epoch in run.epochs(1):
        for _ in run.train(until("seen training"), length=100_000):
            run.log({"loss": 0.25, "a_name_so_long_that_its_value_cannot_fit": 1.0})
        print("my own line", flush=True)
        for _ in run.evaluate(until("seen evaluation")):
            run.log({"acc": 0.75})
        assert not any("tqdm" in thread.name for thread in threading.enumerate())
        assert multiprocessing.get_start_method(allow_none=True) is None
"""


def test_on_a_terminal_bars_move_and_only_results_stay(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 100))
    screen = pyte.Screen(100, 40)
    emulator = pyte.ByteStream(screen)

    def watch_for(pattern):
        while not re.search(pattern, "\n".join(screen.display), re.MULTILINE):
            emulator.feed(os.read(ours, 4096))

    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", WATCHED]
    process = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        watch_for(r"^epoch 0/0 train +0%\|.{10}\| [1-9]\d*/100000 \[.*\]  loss 0.25 *$")
        (tmp_path / "seen training").touch()
        watch_for(r"^epoch 0/0 val [1-9]\d* \[")
        (tmp_path / "seen evaluation").touch()
        watch_for(r"val/acc  0.75 \(epoch 0\).*\(epoch 0\).*\(epoch 0\)")
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)

    lines = [line.rstrip() for line in screen.display if line.strip()]
    after_mine = [
        re.sub(r"step \d+", "step N", line) for line in lines[lines.index("my own line") + 1 :]
    ]
    assert after_mine[0] == "epoch 0  step N  val/acc 0.75"
    assert after_mine[1].startswith("epoch 0  step N  epoch/loss 0.25")
    assert after_mine[2].startswith("epoch 0/0 train   0%|")
    assert after_mine[3].startswith("Completed at step N")


FORKING = """
import select, sys, time, torch, traincore

class Talkative(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        sys.stderr.flush()
        return index

loader = torch.utils.data.DataLoader(Talkative(), num_workers=1, multiprocessing_context="fork")
with traincore.Run("run", plugins=["console"], strict=True) as run:
    run.log({"wall": traincore.Table([["é" * 200] * 20] * 30)})
    while sys.argv[1] == "unread" and select.select([], [2], [], 0)[1]:
        time.sleep(0.01)  # until the table has filled the pipe
    for epoch in run.epochs(8):
        for _ in run.train(loader):
            run.log({"loss": 0.5})
    print("trained", run.step, flush=True)
"""


def start_forking(folder, pipe, **environment):
    command = [sys.executable, "-c", FORKING, pipe]
    environment["PYTHONUNBUFFERED"] = ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes)


def test_a_pipe_gets_plain_lines_in_its_own_encoding(tmp_path):
    process = start_forking(tmp_path, "read", PYTHONIOENCODING="ascii")
    out, err = process.communicate()

    assert (process.returncode, out) == (0, b"trained 16\n")
    assert re.fullmatch(rb"[ -~\n]+", err)
    assert rb"\xe9\xe9" in err
    assert err.count(b"epoch/loss 0.5\n") == 8


def test_a_pipe_that_nobody_reads_holds_up_no_forked_worker(tmp_path):
    process = start_forking(tmp_path, "unread")
    try:
        assert process.stdout.readline() == b"trained 16\n"
        process.stderr.close()  # as `head` would
        assert process.wait() == 0
    finally:
        process.kill()
        process.stdout.close()


CELL = """
with traincore.Run("{name}", plugins=["console"], strict=True) as run:
    for epoch in run.epochs(2):
        for _ in run.train(range(30)):
            time.sleep(0.01)  # so that the bar is drawn several times
            run.log({{"{name}": 0.5}})
"""


def test_in_a_notebook_each_cell_gets_its_own_lines_and_one_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    sources = [
        "import sys, time, traincore; sys.modules['ipywidgets'] = None",
        CELL.format(name="plain"),
        "del sys.modules['ipywidgets']; import ipywidgets",
        CELL.format(name="widgets"),
        "pass",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    assert [cell.outputs for cell in notebook.cells[::2]] == [[], [], []]
    for cell, name in zip(notebook.cells[1::2], ["plain", "widgets"], strict=True):
        [bar] = [output.data["text/plain"] for output in cell.outputs if "data" in output]
        assert re.fullmatch(rf"epoch 1/1 train 100%\|█{{10}}\| 30/30 \[.*\]  {name} 0.5", bar)
        streams = [output for output in cell.outputs if "data" not in output]
        assert {stream.name for stream in streams} == {"stdout"}
        lines = "".join(stream.text for stream in streams).split("\n")
        assert lines[1:3] == [
            f"epoch 0  step 30  epoch/{name} 0.5",
            f"epoch 1  step 60  epoch/{name} 0.5",
        ]
        assert lines[3].startswith("Completed at step 60")


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
def test_two_consoles_share_a_terminal_and_leave_no_bar_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())

    def shown():
        screen = pyte.Screen(80, 40)
        pyte.Stream(screen).feed(terminal.getvalue().replace("\n", "\r\n"))
        return [line.rstrip() for line in screen.display if line.strip()]

    def shows_bar(length):
        return re.search(rf"\| \d+/{length} \[", shown()[-1] if shown() else "")

    monkeypatch.chdir(tmp_path)
    with traincore.Run("outer", plugins=["console"], strict=True) as outer:
        for _ in outer.train(range(1)):
            wait_until(lambda: shows_bar(1))
            with traincore.Run("inner", plugins=["console"], strict=True) as inner:
                for _ in inner.train(range(2)):
                    inner.log({"loss": 0.5})
            wait_until(lambda: shows_bar(1))

    bars = [re.search(r"\| (\d+/\d+) \[", line) for line in shown()]
    assert [bar[1] for bar in bars if bar] == ["2/2", "1/1"]
    assert sum(line.startswith("Completed at step") for line in shown()) == 2
    assert "epoch 0  step 2  epoch/loss 0.5" in shown()
