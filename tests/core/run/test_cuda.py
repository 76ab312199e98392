"""What `make gpu` proves of the core. Where a test's code can run on the CPU, it does so too."""

import gc
import json
import math
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import traincore
from benchmarks import cuda as cuda_benchmarks
from support import devices, gpu_check
from support.devices import (
    STEPS,
    in_new_processes,
    interrupt,
    keep_busy,
    needs_write_hook,
    network,
    no_syncs,
    on_each_device,
    train,
)
from support.processes import wait_until
from support.recording import Sink, rows
from support.resuming import warnings_in
from traincore import Run
from traincore._compat.cuda import CudaCopy

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@on_each_device
def test_a_step_that_logs_never_syncs_the_device(tmp_path, device):
    model = nn.Linear(2, 2).to(device)
    total = torch.zeros((), device=device)
    with Run(tmp_path, state={"model": model}, plugins=["csv", "checkpoint"]) as run:
        steps = run.train(range(2001))
        next(steps)
        with no_syncs(device):
            for index in range(2000):
                if index == 1950:  # the debug mode does not see a wait for an event
                    is_busy = keep_busy(device)
                total += 1
                run.log({"total": total}, weight=total)
                next(steps)
        assert is_busy()
        list(steps)
    assert [values["total"] for *_, values in rows(tmp_path)[:-1]] == list(range(1, 2001))


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "compiles", "checkpoint"),
    [
        (None, False, {}),
        (torch.float16, False, {"background": False}),
        pytest.param(torch.float16, False, {"overlap": True}, marks=needs_write_hook),
        (None, False, {"frozen": "share"}),
        (None, False, {"frozen": "skip"}),
        (torch.bfloat16, True, {}),
    ],
    ids=["float32", "float16", "overlapped save", "shared", "skipped", "compiled bfloat16"],
)
def test_a_resume_is_exact(tmp_path, caplog, device, dtype, compiles, checkpoint):
    def model():
        backend = "aot_eager" if device == "cpu" else "inductor"  # the CPU's needs a C++ compiler
        return torch.compile(network(device), backend=backend) if compiles else network(device)

    expected = train(None, model(), device, dtype=dtype)
    train(tmp_path, model(), device, dtype=dtype, at_step=interrupt, **checkpoint)
    assert train(tmp_path, model(), device, dtype=dtype, seed=2, **checkpoint) == expected
    assert traincore.read_run(tmp_path).attempts[-1]["resume_check"] == "verified"
    if checkpoint.get("frozen") != "skip":
        assert traincore.load(tmp_path).state["totals"]["loss"].is_cpu
    assert not warnings_in(caplog)


@pytest.mark.gpu
@needs_two_gpus
@pytest.mark.parametrize("sets_device", [True, False])
def test_a_resume_on_another_gpu_is_exact(tmp_path, caplog, sets_device):
    def train_on(index, folder, **options):
        with torch.cuda.device(index if sets_device else 0):
            return train(folder, network(f"cuda:{index}"), f"cuda:{index}", **options)

    train_on(0, tmp_path, at_step=interrupt)
    assert train_on(1, tmp_path, seed=2) == train_on(0, None)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("device", "backend", "wrappers"),
    [
        ("cpu", "gloo", ["ddp", "fsdp2"]),
        pytest.param("cuda", "nccl", ["ddp", "fsdp2"], marks=pytest.mark.gpu),
        pytest.param("cuda", "gloo", ["ddp"], marks=pytest.mark.gpu),  # ranks may share one GPU
    ],
)
def test_killed_ranks_resume_exactly(tmp_path, device, backend, wrappers):
    size = torch.cuda.device_count() if backend == "nccl" else 2
    job = devices.train_as_rank, size, size, device, backend, tmp_path, wrappers
    killed = in_new_processes(*job, "killed", may_fork=device == "cpu")
    assert -signal.SIGKILL in [child.code for child in killed], killed[0].output
    for rank, child in enumerate(in_new_processes(*job, "resumed", may_fork=device == "cpu")):
        assert (child.code, "traincore:" in child.output) == (0, False), child.output
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == dict.fromkeys(wrappers, True)
    for name in wrappers:
        assert "step-00000003" in traincore.read_run(tmp_path / name).attempts[-1]["resumed_from"]
        norms = [values["grad_norm"] for *_, values in rows(tmp_path / name)[1:STEPS:2]]
        assert all(0 < each < math.inf for each in norms)


@on_each_device
def test_no_thread_makes_a_context_on_another_gpu(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    [child] = in_new_processes(
        devices.contexts_after_training, 1, device, tmp_path, may_fork=device == "cpu"
    )
    assert child.code == 0, child.output
    last = [torch.cuda.device_count() - 1] if device == "cuda" else []
    assert json.loads((tmp_path / "contexts.json").read_text()) == last


@on_each_device
def test_a_failure_of_the_device_is_recorded(tmp_path, device):
    [child] = in_new_processes(devices.index_out_of_range, 1, device, tmp_path)
    reason = traincore.read_run(tmp_path).attempts[-1]["reason"]
    assert ("device-side assert" if device == "cuda" else "out of bounds") in reason, child.output


@on_each_device
def test_an_alert_gets_out_while_the_device_is_busy(tmp_path, device):
    one = torch.ones((), device=device)
    with Run(tmp_path, plugins=[sink := Sink()]) as run:
        for step in run.train(range(3)):
            if step == 1:
                is_busy = keep_busy(device)
            run.log({"x": one})
            if step == 2:
                run.alert("stalled")
                wait_until(lambda: any(isinstance(it, traincore.Alert) for it in sink.events))
                assert is_busy()


def collect_garbage(_):
    gc.unfreeze()  # conftest.py has frozen what the worker inherited
    return gc.collect()


@on_each_device
def test_a_forked_worker_may_collect_what_an_earlier_run_left(tmp_path, device):
    model = network(device)
    gc.collect()  # what earlier tests left
    gc.disable()
    try:
        train(tmp_path, model, device)
        loader = DataLoader(
            [0], num_workers=1, collate_fn=collect_garbage, multiprocessing_context="fork"
        )
        assert next(iter(loader)) > 0
    finally:
        gc.enable()


@pytest.mark.gpu
def test_another_thread_may_wait_for_a_copy_while_a_graph_is_captured():
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    first, second = CudaCopy(total), CudaCopy(total)
    with ThreadPoolExecutor() as threads, torch.cuda.graph(graph):
        total += 1
        assert threads.submit(first.is_done).result()
        threads.submit(second.synchronize).result()
    graph.replay()
    assert total.item() == 1


@pytest.mark.gpu
def test_a_step_may_capture_a_graph_while_records_and_a_save_are_on_their_way(tmp_path):
    model, total, sink = network("cuda"), torch.zeros((), device="cuda"), Sink()
    graph, plugins = torch.cuda.CUDAGraph(), [sink, {"checkpoint": {"every_steps": 1}}]
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), Run(tmp_path, state={"model": model}, plugins=plugins) as run:
        for step in run.train(range(4)):
            if step == 2:
                with torch.cuda.graph(graph, stream=stream):  # which has also logged
                    total += 10
                    time.sleep(1)  # several ticks of the threads in the background
                    with pytest.raises(traincore.LogError, match="after the replay"):
                        run.log({"total": total})
            if step >= 2:
                graph.replay()
            run.log({"total": total})
    assert [each.values["total"] for each in sink.records[:4]] == [0, 0, 10, 20]


@on_each_device
def test_the_staging_buffer_is_pinned_for_a_gpu_until_the_run_ends(tmp_path, device):
    plugins = {"checkpoint": {"every_steps": 1}}
    with Run(tmp_path, state={"model": network(device)}, plugins=plugins) as run:
        list(run.train([0]))
        buffer = run.plugins["checkpoint"]._store._staging._bytes
        assert (len(buffer) > 0, buffer.is_pinned()) == (True, device == "cuda")
    assert not buffer.is_pinned()


def test_make_gpu_says_so_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"^There is no GPU: torch .* Nothing was run"):
        gpu_check.describe_gpus()


@pytest.mark.slow
def test_the_benchmarks_of_make_gpu_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.sync", lambda: None)  # it would wait for other tests' files
    cuda_benchmarks.rehearse()
    assert capsys.readouterr().out.count("| traincore |") == 3
