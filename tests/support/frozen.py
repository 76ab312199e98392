"""Fine-tuning a small head on a frozen base, in one process and on several ranks."""

import os
import signal

import torch
from torch import nn

import traincore

WIDTH = 256
BASE_BYTES = 2 * WIDTH * (WIDTH + 1) * 4


class Tuned(nn.Module):
    def __init__(self, seed=0, width=WIDTH):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.base.requires_grad_(False)
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.base(x))


def update(model, width=WIDTH):
    model(torch.randn(2, width)).square().mean().backward()
    with torch.no_grad():
        for each in model.parameters():
            if each.grad is not None:
                each.sub_(each.grad, alpha=0.01).grad = None


def tune(folder, steps, model=None, after_step=lambda run: None, state=(), **options):
    """Save at every step until `steps`, and return the model."""
    model = Tuned() if model is None else model
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 4, **options}}
    state = {"model": model, **dict(state)}
    with traincore.Run(folder, state=state, plugins=plugins, max_steps=steps) as run:
        for _ in run.steps(99):
            update(model)
            after_step(run)
    return model


def weights(state):
    state = state.state_dict() if isinstance(state, nn.Module) else state
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    return {key: value.detach().clone().numpy().tobytes() for key, value in whole.items()}


def disk_use(folder):
    """The bytes below a folder, with hard links counted once."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({status.st_ino: status.st_size for status in files}.values())


def shared_files(folder):
    return sorted(folder.glob("checkpoints/step-*/traincore.frozen-*"))


def flip_a_bit(path, at=-1):
    """In place and with the old time stamp, as a failing disk would."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def killed_at_nth_call(folder, nth):
    """Kill a run that shares, and must mend a damaged file, at its Nth call of the filesystem."""
    calls = []

    def counted(function):
        def call(*arguments, **named):
            if any("checkpoints" in str(each) for each in arguments):
                calls.append(function)
                if len(calls) == nth:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **named)

        return call

    for name in ("link", "rename", "replace", "mkdir"):
        setattr(os, name, counted(getattr(os, name)))

    def damage(run):
        if run.step == 2:
            run.checkpoints()
            flip_a_bit(shared_files(folder)[0])

    tune(folder, 3, after_step=damage, frozen="share", keep_last=2)


def on_ranks(rank, folder, steps):
    """For FSDP2 and for DDP, with each kind of `frozen`: the weights after `steps`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    found = {}
    for frozen in ("copy", "share", "skip"):
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        models = {
            "fsdp": fully_shard(Tuned(), mesh=mesh),
            "ddp": nn.parallel.DistributedDataParallel(Tuned()),
        }
        for kind, model in models.items():
            tune(folder / f"{kind}-{frozen}", steps, model, frozen=frozen)
            found[kind, frozen] = weights(getattr(model, "module", model))
    return found
