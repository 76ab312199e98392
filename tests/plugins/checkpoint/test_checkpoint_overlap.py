"""With `overlap`, a checkpoint holds one step's values, and no live tensor moves."""

import os
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import traincore
from support.devices import needs_write_hook
from support.overlap import OPTIONS, WIDTH, check_every_step, late_copies, on_ranks, saved_tensors
from support.ranks import results, run_ranks
from traincore_checkpoint import _overlap
from traincore_checkpoint._compat_storage import WriteHook

LARGE = WIDTH * WIDTH
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_write_hook])]


def run_of(folder, state):
    return traincore.Run(folder, state=state, plugins={"checkpoint": OPTIONS})


def with_optimizer(device, kind=torch.optim.Adam, **options):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(device)
    optimizer = kind(model.parameters(), lr=0.01, **options)

    def step():
        model(torch.randn(4, WIDTH, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optimizer": optimizer}, step


def through_data(device):
    model = nn.Linear(WIDTH, WIDTH, device=device)
    return {"model": model}, lambda: model.weight.data.add_(1)


def batch_norm(device):
    model = nn.BatchNorm1d(LARGE, device=device)
    return {"model": model}, lambda: model(torch.randn(2, LARGE, device=device))


def moving_average(device):
    state, train = with_optimizer(device)
    average = AveragedModel(state["model"], multi_avg_fn=get_ema_multi_avg_fn(0.5))
    return state | {"average": average}, lambda: (
        average.update_parameters(state["model"]),
        train(),
    )


def in_the_forward_pass(device):
    table = nn.Embedding(WIDTH, WIDTH, max_norm=1, device=device)
    return {"model": table}, lambda: table(torch.randint(WIDTH, [8], device=device))


def views_of_one_storage(device):
    flat = torch.randn(3, WIDTH, WIDTH, device=device)
    views = {"plain": flat[0], "transposed": flat[1].T, "small": flat[2, 0]}
    return {"views": views}, lambda: flat.mul_(2)


def channels_last(device):
    layer = nn.Conv2d(96, 96, 3, device=device, dtype=torch.bfloat16)
    layer.to(memory_format=torch.channels_last).requires_grad_(False)
    return {"model": layer}, lambda: layer.weight.uniform_()


def on_another_thread(device):
    tensor = torch.zeros(LARGE, device=device)

    def step():
        (thread := threading.Thread(target=tensor.add_, args=(1,))).start()
        thread.join()

    return {"tensor": tensor}, step


WRITERS = {
    "fused": lambda device: with_optimizer(device, fused=True),
    "foreach": lambda device: with_optimizer(device, foreach=True),
    "loop": lambda device: with_optimizer(device, torch.optim.SGD, momentum=0.9, foreach=False),
    **{f.__name__: f for f in (through_data, batch_norm, moving_average, in_the_forward_pass)},
    **{f.__name__: f for f in (views_of_one_storage, channels_last, on_another_thread)},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_comes_first_changes_no_checkpoint_and_no_address(tmp_path, writer, device):
    with late_copies() as left:
        first, *later = check_every_step(tmp_path, *WRITERS[writer](device))
    assert len(left) >= 4
    assert later == [first] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_that_races_with_the_copy_waits_for_it(tmp_path, device):
    tensors = {str(index): torch.zeros(1 << 20, device=device) for index in range(4)}

    def step():
        torch._foreach_add_(list(reversed(tensors.values())), 1)

    first, *later = check_every_step(tmp_path, {"tensors": tensors}, step, steps=8)
    assert later == [first] * 7


def test_a_write_in_compiled_code_waits_and_the_hook_is_not_compiled(tmp_path):
    tensor, graphs = torch.zeros(LARGE), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def step():
        tensor.untyped_storage().data_ptr()  # breaks the graph, and calls the hook
        tensor.add_(1)

    step()
    compiled = len(graphs)
    with late_copies():
        check_every_step(tmp_path, {"tensor": tensor}, step)
    assert len(graphs) == compiled


def free_and_refill(tensor):
    storage, value = tensor.untyped_storage(), tensor[0].item()
    storage.resize_(0)  # as FSDP does
    storage.resize_(tensor.nbytes)
    tensor.fill_(value + 1)


@pytest.mark.parametrize(
    "change",
    [
        free_and_refill,
        lambda tensor: tensor.resize_(2 * LARGE).fill_(2),
        lambda tensor: setattr(tensor, "data", tensor + 1),
        lambda tensor: tensor.set_(tensor + 1),
        lambda tensor: tensor.share_memory_().add_(1),
        lambda tensor: np.add(tensor.numpy(), 1, out=tensor.numpy()),
        lambda tensor: torch.from_dlpack(tensor.__dlpack__()).add_(1),
    ],
)
def test_memory_may_be_freed_replaced_or_exported_before_the_copy(tmp_path, change):
    tensor = torch.zeros(LARGE)
    with late_copies() as left, run_of(tmp_path, {"tensor": tensor}) as run:
        for index in run.train(range(2)):
            change(tensor) if index else tensor.add_(1)
    assert left
    assert {step: set(t.tolist()) for step, (t,) in saved_tensors(tmp_path).items()} == {
        1: {1},
        2: {2},
    }


def test_memory_that_others_can_write_is_copied_at_once(tmp_path):
    viewed, array = torch.zeros(LARGE), np.zeros(LARGE)
    state = {"viewed": viewed, "borrowed": torch.from_numpy(array), "array": np.zeros(LARGE)}
    state["shared"] = torch.zeros(LARGE).share_memory_()
    views = viewed.numpy(), array, state["array"]
    with late_copies() as left:
        check_every_step(tmp_path, state, lambda: [np.add(view, 1, out=view) for view in views])
    assert not left


def test_a_resumed_state_is_overlapped_too_and_trains_to_the_same_weights(tmp_path):
    def train(folder, max_steps):
        torch.manual_seed(0)
        state, step = with_optimizer("cpu")
        plugins = {"checkpoint": OPTIONS}
        with traincore.Run(folder, state=state, plugins=plugins, max_steps=max_steps) as run:
            for _ in run.train(range(4)):
                step()
        return state["model"].state_dict()

    train(tmp_path / "resumed", 2)
    with late_copies() as left:
        resumed = train(tmp_path / "resumed", 4)
    assert len(left) == 2 * 6  # two saves of two weights, each with two moments
    torch.testing.assert_close(resumed, train(tmp_path / "unbroken", 4), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_during_the_copy_can_write(tmp_path):
    tensor = torch.zeros(LARGE)
    plugins = {"checkpoint": OPTIONS}
    with late_copies(), traincore.Run(tmp_path, state={"t": tensor}, plugins=plugins) as run:
        for index in run.train(range(2)):
            if index:
                (copy,) = run.plugins["checkpoint"]._store._staging._overlap._on_host
                with copy._lock:  # as if the background thread, which a child lacks, had it
                    if not (child := os.fork()):
                        os._exit(int(tensor.add_(1)[0]))
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_wait_that_is_interrupted_drops_the_checkpoint(tmp_path, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    def train():
        with late_copies(), run_of(tmp_path, {"tensor": tensor}) as run:
            for _ in run.train(range(4)):
                if run.step == 3:
                    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
                    monkeypatch.setattr(_overlap._HostCopy, "_finish", finish_off_main_thread)
                tensor.add_(1)

    def finish_off_main_thread(self, finish=_overlap._HostCopy._finish):
        (interrupted if threading.current_thread() is threading.main_thread() else finish)(self)

    tensor = torch.zeros(LARGE)
    with pytest.raises(traincore.CheckpointError, match="interrupted as it waited"):
        train()
    assert list(saved_tensors(tmp_path)) == [1]


@pytest.mark.parametrize("private", ["_lazy_clone", None])
def test_a_torch_without_the_hook_is_named_once_and_copies(tmp_path, monkeypatch, caplog, private):
    if private:
        monkeypatch.delattr(torch, private)
    else:
        monkeypatch.setattr("traincore_checkpoint._compat_storage._TORCHS_FUNCTION", "missing")
    with late_copies() as left:
        check_every_step(tmp_path, *through_data("cpu"))
    assert not left
    assert [("overlap=True needs" in message) for message in caplog.messages] == [True]


def test_torch_calls_the_hook_once_and_only_for_a_write():
    hook, tensor, seen = WriteHook.find(), torch.zeros(4), []
    assert hook.set(tensor.untyped_storage(), lambda: seen.append("first"))
    assert not hook.set(tensor.untyped_storage(), lambda: seen.append("second"))
    assert (tensor + 1).sum() == 4
    assert seen == []
    tensor.add_(1).add_(1)
    assert seen == ["first"]
    assert not hook.clear(tensor.untyped_storage())
    hook.set(tensor.untyped_storage(), lambda: seen.append("cleared"))
    assert hook.clear(tensor.untyped_storage())
    assert torch._lazy_clone(tensor).add_(1).tolist() == [3] * 4
    assert seen == ["first"]


def test_overlap_needs_a_background_save(tmp_path):
    plugins = {"checkpoint": {"overlap": True, "background": False}}
    with pytest.raises(traincore.ConfigError, match="Drop one of them"):
        traincore.Run(tmp_path, plugins=plugins).__enter__()


def test_replicas_and_shards_on_two_ranks(tmp_path):
    on_ranks_0_and_1 = [{"ddp": 12, "fsdp": 12}, {"ddp": 0, "fsdp": 12}]
    assert results(run_ranks(2, on_ranks, tmp_path)) == on_ranks_0_and_1


@pytest.mark.gpu
@needs_write_hook
def test_the_host_does_not_wait_for_the_device(tmp_path):
    state, step = with_optimizer("cuda", fused=True)
    with run_of(tmp_path, state) as run:
        steps = run.train(range(40))
        for _ in range(30):  # past the first saves, which watch the gradients
            next(steps)
            step()
        run.checkpoints()
        torch.cuda._sleep(4_000_000_000)
        next(steps)
        assert not torch.cuda.current_stream().query()
        for _ in steps:
            step()


@pytest.mark.gpu
@needs_write_hook
@pytest.mark.parametrize("capture_in_step", [0, 2])
def test_a_cuda_graph_is_captured_and_replayed_beside_a_save(tmp_path, capture_in_step):
    tensor, graph, steps = (
        torch.zeros(1 << 26, device="cuda"),
        torch.cuda.CUDAGraph(),
        iter(range(9)),
    )

    def step():
        if (index := next(steps)) == capture_in_step:
            with torch.cuda.graph(graph):
                tensor.copy_(tensor + 1)
        graph.replay() if index >= capture_in_step else tensor.add_(1)

    first, *later = check_every_step(tmp_path, {"tensor": tensor}, step)
    assert later == [first] * 3
