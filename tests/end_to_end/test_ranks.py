import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
from click.testing import CliRunner

import traincore
from support import ranks
from support.ranks import Parallel, parallel_training, results, run_ranks
from support.recording import rows
from support.training import timeless_csv
from traincore._cli import main


def committed(folder):
    return sorted(path.name for path in folder.glob("checkpoints/[!.]*"))


def test_values_are_weighted_means_over_all_ranks(tmp_path):
    first, second = results(run_ranks(2, ranks.uneven_logging, tmp_path))
    assert rows(tmp_path) == [
        (0, 0, "run", {"size": 5, "only": 1}),
        (1, 0, "train", {"x": (1 + 2 * 11) / 3, "rank0": 1, "rank1": 1}),
        (2, 0, "train", {"x": 12, "rank1": 2}),
        (2, 0, "val", {"x": (1 + 4 + 9 + 11) / 7, "accuracy": 0.25}),
        (2, 0, "lonely", {"x": 7, "accuracy": 1}),
        (2, 0, "own", {"x": 4}),
        (2, 0, "epoch", {"x": (1 + 22 + 24) / 5, "rank0": 1, "rank1": 1.5}),
    ]
    run_id = traincore.read_run(tmp_path).id
    assert (first[0], second[0]) == ((0, 2, run_id), (1, 2, run_id))
    assert first[1] == second[1]
    assert (first[2:], second[2:]) == ((7, ["rank 1: from afar"]), (0, []))


def test_four_ranks_make_one_log(tmp_path):
    results(run_ranks(4, parallel_training, tmp_path, Parallel(epochs=1)))
    assert [row[0] for row in timeless_csv(tmp_path)] == ["step", "1", "2", "3", "3"]
    assert [attempt["world_size"] for attempt in traincore.read_run(tmp_path).attempts] == [4]


def test_all_ranks_take_each_decision_at_the_same_step(tmp_path):
    assert (
        results(run_ranks(2, ranks.asking, tmp_path))
        == [([3, 5, 10, 18], 18, "stopped", "enough")] * 2
    )
    assert traincore.load(tmp_path, which="best").step == 10


def test_saving_by_time_and_early_stopping_are_the_same_on_all_ranks(tmp_path):
    first, second = results(run_ranks(2, ranks.deciding_by_clock_and_patience, tmp_path))
    assert first == second
    assert first[1:] == (12, "stopped")
    assert any(step % 4 for step in first[0])


def test_a_signal_to_one_rank_saves_and_ends_all_with_one_code(tmp_path):
    job = Parallel(checkpoint={}, signal_at=(1, 2, signal.SIGTERM))
    children = run_ranks(2, parallel_training, tmp_path, job)
    assert [child.code for child in children] == [143, 143], [c.output for c in children]
    assert committed(tmp_path) == ["step-00000003"]
    resumed = results(run_ranks(2, parallel_training, tmp_path, Parallel()))
    assert resumed == results(run_ranks(2, parallel_training, None, Parallel()))


@pytest.mark.parametrize(
    ("size", "job"),
    [
        (2, Parallel()),
        (3, Parallel()),
        (2, Parallel(sharded=True)),
        (4, Parallel(sharded=True, replicas=2, checkpoint={"every_steps": 2, "background": False})),
    ],
    ids=["ddp on 2", "ddp on 3", "fsdp2", "hsdp"],
)
def test_a_killed_run_resumes_exactly_on_every_rank(size, job, tmp_path):
    for victim, step in [(size - 1, 3), (0, 5)]:
        killed = replace(job, signal_at=(victim, step, signal.SIGKILL))
        assert all(
            child.code for child in run_ranks(size, parallel_training, tmp_path / "a", killed)
        )
    children = run_ranks(size, parallel_training, tmp_path / "a", job)
    assert results(children) == results(run_ranks(size, parallel_training, None, job))
    assert "step-00000004" in traincore.read_run(tmp_path / "a").attempts[-1]["resumed_from"]
    assert "traincore:" not in "".join(child.output for child in children)
    results(run_ranks(size, parallel_training, tmp_path / "b", job))
    assert timeless_csv(tmp_path / "a") == timeless_csv(tmp_path / "b")


def test_with_no_shared_filesystem_ranks_train_and_save(tmp_path):
    expected = results(run_ranks(2, ranks.on_its_own_disk, tmp_path, Parallel()))
    assert [disk.name for disk in tmp_path.iterdir()] == ["disk of rank 0"]
    assert (
        results(run_ranks(2, parallel_training, tmp_path / "disk of rank 0", Parallel()))
        == expected
    )


def test_a_ranks_own_weights_are_saved_and_it_may_exit_early(tmp_path):
    results(run_ranks(2, ranks.own_tables, tmp_path, 2))
    children = run_ranks(2, ranks.own_tables, tmp_path, None)
    assert [(c.code, c.output) for c in children] == [(0, "[4.0, 0.0]\n"), (0, "[0.0, 4.0]\n")]


def test_one_ctrl_c_to_all_ranks_is_not_taken_for_a_second(tmp_path):
    run_ranks(2, ranks.ctrl_c_heard_first_from_another_rank, tmp_path)
    assert committed(tmp_path) == ["step-00000003"]


def test_shards_saved_by_two_ranks_load_on_three_and_export_whole(tmp_path):
    job = Parallel(sharded=True, options={"max_steps": 3})
    model, optimizer, _ = results(run_ranks(2, parallel_training, tmp_path, job))[0]
    checkpoint = tmp_path / "checkpoints/step-00000003"
    shard = safetensors.torch.load_file(checkpoint / "traincore.shards-00001.safetensors")
    assert (3, 3) in [tensor.shape for tensor in shard.values()]  # of 7 by 3
    children = run_ranks(3, parallel_training, tmp_path, job)
    assert results(children)[0][:2] == (model, optimizer)
    assert results(children)[2][1] == optimizer
    assert "".join(child.output for child in children).count("the data order differs") == 1
    file = tmp_path / "weights.safetensors"
    CliRunner().invoke(main, ["checkpoints", "export", str(tmp_path), "-o", str(file)])
    assert ranks.whole(safetensors.torch.load_file(file)) == model
    results(run_ranks(3, parallel_training, tmp_path, Parallel(sharded=True)))
    assert [r.step for r in traincore.history(tmp_path) if r.phase == "train"] == [*range(1, 9)]


def test_damage_to_one_ranks_shards_sends_all_to_the_older_checkpoint(tmp_path):
    job = Parallel(sharded=True)
    expected = results(run_ranks(2, parallel_training, tmp_path, job))
    shard = (
        tmp_path / "checkpoints" / committed(tmp_path)[-1] / "traincore.shards-00001.safetensors"
    )
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    children = run_ranks(2, parallel_training, tmp_path, job)
    assert results(children) == expected
    assert children[0].output.count(f"{shard} is damaged") == 1


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "disk full"])
def test_nothing_is_committed_unless_every_ranks_part_is_whole(kill, tmp_path):
    assert all(child.code for child in run_ranks(2, ranks.losing_a_shard, tmp_path, kill))
    assert committed(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "rank 1 failed with KeyError: 'my own fault'"),
        ("dies", "one has died or hangs"),
        ("evaluates alone", "pass local=True"),
        ("evaluates alone before backward", "for 2 seconds (rank_timeout)"),
        ("has more batches", "the same number of training batches"),
    ],
)
def test_one_rank_going_wrong_ends_the_others_with_the_cause(how, message, tmp_path):
    children = run_ranks(2, ranks.going_wrong, tmp_path, how)
    assert all(child.code for child in children)
    assert message in children[0].output
    assert traincore.read_run(tmp_path).status == "failed"


def torchrun(folder, agents, *script_arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "a"]
    script = ["-m", "support.ranks", folder, *script_arguments]
    tests = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": tests}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # as the manual advises
    with ExitStack() as stack:
        processes = []
        for flags in agents:
            processes.append(
                subprocess.Popen([*launcher, *flags.split(), *script], env=environment)
            )
            stack.callback(processes[-1].terminate)
        assert [process.wait(240) for process in processes] == [0] * len(agents)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("agents", "argument", "attempts"),
    [
        (["--nnodes 2 --nproc-per-node 1"] * 2, "", 1),
        (["--nproc-per-node 2 --max-restarts 1"], "kill", 2),
    ],
    ids=["two nodes", "a killed worker is restarted"],
)
def test_under_torchrun(agents, argument, attempts, tmp_path):
    expected = results(run_ranks(2, parallel_training, None, Parallel()))
    assert torchrun(tmp_path, agents, argument) == json.loads(json.dumps(expected))
    assert len(traincore.read_run(tmp_path / "run").attempts) == attempts
