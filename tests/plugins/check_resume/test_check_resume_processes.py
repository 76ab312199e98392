"""The real command, with real commands to check: it leaves no process and shows no secret."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.check_resume import write_script
from support.processes import wait_until

COMMAND = [sys.executable, "-m", "traincore", "check-resume"]

DETACHES = """
import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=-1, start_new_session=True)
sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("pids.partial", "w").write(f"{os.getpid()} {child.pid} {sleeper.pid} ")
os.rename("pids.partial", "pids")
print("waiting")
time.sleep(600)
"""


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def survivors():
    """Those of the processes that the script noted which still run."""
    alive = []
    for pid in Path("pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
    return alive


@pytest.mark.timeout(900)
def test_torchrun_with_loader_workers_and_a_fault_on_one_rank():
    script = write_script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        note_pid = lambda _=None: open("pids", "a").write(f"{os.getpid()} ")
        note_pid()
        loader = DataLoader(loader.dataset, 4, num_workers=1, worker_init_fn=note_pid)
        shift = 0
        with traincore.Run("run", state=state) as run:
            for x in run.train(loader):
                shift += run.rank
                update(run, x + shift)
        dist.destroy_process_group()
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    result = run("--steps", "5", "--", *torchrun, "--nproc-per-node", "2", script)
    assert result.returncode == 1, result.stdout
    assert "Not exact: step 4" in result.stdout
    assert "differ there on rank 1" in result.stdout
    assert "Fix: Keep `shift`" in result.stdout
    assert survivors() == []
    assert not Path("run").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_scratch_folder(number, scratch):
    command = [*COMMAND, "--", sys.executable, write_script(DETACHES, setup="")]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as it:
        wait_until(Path("pids").exists)
        it.send_signal(number)
    assert (it.returncode, survivors(), list(scratch.iterdir())) == (128 + number, [], [])


def test_a_command_that_hangs_or_is_not_found():
    result = run("--timeout", "0.5", "--", "sh", "-c", "echo $$ > pids; echo waiting; sleep 600")
    assert (result.returncode, survivors()) == (2, [])
    assert "no progress for 0.5 seconds" in result.stdout
    assert "| waiting" in result.stdout
    result = run("--", "./missing")
    assert result.returncode == 2
    assert "Cannot start ./missing: No such file" in result.stdout


def test_secrets_in_the_output_of_a_failure_are_hidden(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "k3y-0f-the-envir0nment")
    script = write_script("""
        with traincore.Run("run", hparams={"api_key": "k3y-0f-the-scr1pt"}):
            print("the first is", os.environ["SERVICE_API_KEY"])
            raise ValueError("the second is " + "k3y-0f-the-" + "scr1pt".lower())
    """)
    result = run("--", sys.executable, os.fspath(script))
    assert "the first is [hidden]" in result.stdout
    assert "ValueError: the second is [hidden]" in result.stdout
