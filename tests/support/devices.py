"""Training on a chosen kind of device, so that the code of a GPU's tests also runs on the CPU."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import traincore
from support.processes import Child
from traincore_checkpoint._compat_storage import WriteHook

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
needs_write_hook = pytest.mark.skipif(WriteHook.find() is None, reason="overlap needs torch 2.13")
STEPS = 8


@contextmanager
def no_syncs(device):
    """On CUDA, any operation inside that waits for the device raises."""
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device != "cpu":
            torch.cuda.set_sync_debug_mode("default")


def keep_busy(device):
    """Queue about three seconds of work on a GPU. Returns whether it is still at it."""
    if device == "cpu":
        return lambda: True
    torch.cuda._sleep(6_000_000_000)
    event = torch.cuda.current_stream().record_event()
    return lambda: not event.query()


def on_side_stream(device):
    backend = torch.get_device_module(device)
    return backend.stream(backend.Stream())


def network(device):
    torch.manual_seed(0)
    layers = nn.Linear(32, 600), nn.Dropout(), nn.Linear(600, 600), nn.GELU()
    frozen = nn.Linear(600, 600).requires_grad_(False)
    return nn.Sequential(*layers, frozen, nn.Linear(600, 1)).to(device)


def train(folder, model, device, *, dtype=None, seed=1, at_step=lambda run: None, **checkpoint):
    """Returns the weights, and a total that is kept on the device. With no folder, a plain loop."""
    kind = torch.device(device).type
    optimizer, totals = torch.optim.Adam(model.parameters(), fused=True), {}
    scaler = torch.amp.GradScaler(kind, 2.0**20, growth_interval=2, enabled=dtype is torch.float16)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "totals": totals}
    plugins = {"checkpoint": {"every_steps": 3, **checkpoint}, "monitor": {"every": 2}}
    torch.manual_seed(seed)
    run = folder and traincore.Run(folder, state=state, plugins=plugins)
    with suppress(InterruptedError), run or nullcontext():
        for _ in run.train(range(STEPS)) if run else range(STEPS):
            with torch.autocast(kind, dtype, enabled=dtype is not None):
                loss = model(torch.randn(8, 32, device=device)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            totals["loss"] = totals.get("loss", 0) + loss.detach()
            if run:
                run.log({"loss": loss})
                at_step(run)
    tensors = [getattr(each, "to_local", each.detach)() for each in model.parameters()]
    return [each.flatten()[:4096].tolist() for each in (*tensors, totals["loss"])]


def interrupt(run):
    if run.step == 6:
        run.checkpoints()
        raise InterruptedError


def in_new_processes(function, size, *arguments, may_fork=False):
    """Call a function of this module with each rank. A fork is quick, but CUDA may not survive."""
    start = (function,) if may_fork else (_execute, function.__name__)
    with ExitStack() as stack:
        children = [stack.enter_context(Child(*start, rank, *arguments)) for rank in range(size)]
        return [child.wait(200) for child in children]


def _execute(*arguments):
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, "-m", __name__, json.dumps(arguments, default=str)])


def train_as_rank(rank, size, kind, backend, folder, wrappers, stage):
    """In the stage "killed", each run is interrupted, and the last one by a kill of every rank."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def wrapped(name):
        if name == "ddp":
            return DistributedDataParallel(network(device), bucket_cap_mb=0.5)
        return fully_shard(network(device), mesh=init_device_mesh(kind, (size,)))

    def kill(run):
        if run.step == 6:
            run.checkpoints()
            os.kill(os.getpid(), signal.SIGKILL)

    backend_module, folder = torch.get_device_module(kind), Path(folder)
    device = torch.device(kind, rank % backend_module.device_count())
    backend_module.set_device(device)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    bound = {"device_id": device} if backend == "nccl" else {}
    dist.init_process_group(
        backend, f"file://{folder}/{stage}", rank=rank, world_size=size, **bound
    )
    is_exact = {}
    for name in wrappers:
        options = {"seed": rank, "dtype": torch.bfloat16 if kind == "cuda" else None}
        if stage == "killed":
            end = kill if name == wrappers[-1] else interrupt
            train(folder / name, wrapped(name), device, at_step=end, **options)
        else:
            found = train(folder / name, wrapped(name), device, **options)
            is_exact[name] = found == train(None, wrapped(name), device, **options)
    (folder / f"{rank}.json").write_text(json.dumps(is_exact))
    dist.destroy_process_group()


def index_out_of_range(_, device, folder):
    """On a GPU, that fails every later call, and is noticed only then."""

    def fail(run):
        if run.step == 5:
            torch.zeros(1, device=device)[torch.tensor([9], device=device)].item()

    train(folder, network(device), device, at_step=fail)


def contexts_after_training(_, kind, folder):
    """Trains on the last device, and writes down which GPUs have a context."""
    backend = torch.get_device_module(kind)
    backend.set_device(device := torch.device(kind, backend.device_count() - 1))
    for name, options in {"plain": {}, "other": {"overlap": True, "frozen": "share"}}.items():
        train(f"{folder}/{name}", network(device), device, **options)
    gpus = range(torch.cuda.device_count() if kind == "cuda" else 0)
    used = [index for index in gpus if torch._C._cuda_hasPrimaryContext(index)]
    Path(folder, "contexts.json").write_text(json.dumps(used))


if __name__ == "__main__":
    function_name, *function_arguments = json.loads(sys.argv[1])
    globals()[function_name](*function_arguments)
