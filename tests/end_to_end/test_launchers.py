"""What a launcher needs of a run's end: it kills all ranks soon after a signal or an exit."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

import traincore
from support import closing_ranks, launched
from support.pages import code_blocks
from support.processes import wait_until
from support.ranks import results, run_ranks


def test_no_rank_gets_out_before_rank_zero_has_closed(tmp_path):
    ways = ["completed", "signal", "rank 0 raises", "all raise"]
    closed = results(run_ranks(2, closing_ranks.end_in_each_way, tmp_path, ways))
    assert closed == [dict.fromkeys(ways, True)] * 2


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_rank_that_fails_lets_the_commit_end_first(is_disk_full, tmp_path):
    first, second = run_ranks(2, closing_ranks.fail_during_a_commit, tmp_path, is_disk_full)
    assert (first.code, second.code) == (1, 1)
    assert "KeyError: 'my own fault'" in first.output
    assert ("Rank 1 failed with CheckpointError" in first.output) == is_disk_full
    committed = [path.name for path in tmp_path.glob("checkpoints/[!.]*")]
    assert committed == ([] if is_disk_full else ["step-00000001"])


def test_the_manuals_torchrun_passes_on_a_signal_and_waits_for_the_run(tmp_path):
    [command] = [block.code for block in code_blocks("launchers.md", "torchrun")]
    flags = shlex.split(command.replace("\\\n", ""))[1:-1]
    flags += ["--nproc-per-node=2", "--local-addr=127.0.0.1", launched.__file__]
    (tmp_path / "slow").touch()
    (tmp_path / "closing").write_text("1")
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *flags],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    ) as torchrun:
        try:
            wait_until((tmp_path / "training").exists, 240)
            torchrun.send_signal(signal.SIGUSR1)
            assert torchrun.wait(120) == 1
        finally:
            torchrun.terminate()
    [attempt] = traincore.read_run(tmp_path / "run").attempts
    assert (attempt["outcome"], attempt["reason"]) == ("interrupted", "SIGUSR1")
    assert traincore.load(tmp_path / "run").step == attempt["step"]
    assert (tmp_path / "outcomes").read_text() == "interrupted\n"
