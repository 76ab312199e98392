"""Set-ups of `DistributedDataParallel`, each trained unbroken and then with breaks."""

import gc
import logging
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817
from torch.utils.checkpoint import checkpoint

import traincore
from traincore._compat import ddp as compat

STEPS = 5


class Network(nn.Module):
    """It uses its layers in another order than it defines them in."""

    def __init__(self, spare=False, recompute=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(4))
        self.spare, self.recompute = nn.Linear(5, 5) if spare else None, recompute

    def forward(self, x):
        for index in (2, 0, 3, 1):
            again = self.recompute and x.requires_grad
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=True) if again else layer(x)).tanh()
        return x


class Centred(Network):
    """Its output depends on a buffer that each rank moves in its own way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(24))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.mean)


class Sparse(Network):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 24, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table((x[:, 0] > 0).long()))


class Holder:
    def __init__(self, module):
        self.module = module
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


def setup(model, state=None, **options):
    return SimpleNamespace(model=model, state=state or {"model": model}, **options)


def small_buckets(network=None, **options):
    return DDP(network or Network(), bucket_cap_mb=0.002, **options)


def with_hook(hook, state=None):
    (model := small_buckets()).register_comm_hook(state, hook)
    return model


def power_sgd():
    own = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model = DDP(Network())  # gloo cannot run this hook on several buckets at once
    model.register_comm_hook(own, powerSGD_hook.powerSGD_hook)
    return setup(model, {"model": model, "hook": traincore.attributes(own)})


def counting_hooks():
    """A resume that ran a backward pass of its own would change the counts, and so the weights."""
    calls = {"buckets": 0, "gradients": 0}

    def communicate(_, bucket):
        calls["buckets"] += 1
        bucket.buffer().mul_(1 + calls["buckets"] / 100 + calls["gradients"] / 1000)
        return default_hooks.allreduce_hook(None, bucket)

    model = with_hook(communicate)
    next(model.parameters()).register_hook(lambda _: calls.update(gradients=calls["gradients"] + 1))
    return setup(model, {"model": model, "calls": calls})


def local_gradients():
    def keep(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    return setup(with_hook(keep))


def two_wrappers():
    first, second = small_buckets(), DDP(Network())
    return setup(nn.Sequential(first, second), {"first": first, "second": second.module})


def hidden(wrap):
    bare = Network()
    return setup(wrap(bare), {"model": bare})


def frozen_heap():
    built = hidden(DDP)
    gc.freeze()
    return built


def replaced():
    old = DDP(bare := Network())
    vars(old)["cycle"] = old
    return setup(DDP(bare), {"model": bare})


def in_subgroups():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    return setup(DDP(Network(), process_group=group))


def views_that_are_never_rebuilt():
    model = DDP(Network(), find_unused_parameters=True, gradient_as_bucket_view=True)
    return setup(model, zeroes=True)


def in_an_object():
    return setup(model := DDP(Network()), {"holder": Holder(model)})


SETUPS = {
    "default": lambda: setup(DDP(Network())),
    "several buckets": lambda: setup(small_buckets()),
    "unused parameters": lambda: setup(small_buckets(Network(True), find_unused_parameters=True)),
    "bucket views": lambda: setup(small_buckets(gradient_as_bucket_view=True), zeroes=True),
    "bucket views, replayed": lambda: setup(
        DDP(Network(), gradient_as_bucket_view=True), zeroes=True, warms_up=True, replays=True
    ),
    "static graph": lambda: setup(small_buckets(Network(True, True), static_graph=True)),
    "no_sync": lambda: setup(small_buckets(gradient_as_bucket_view=True), accumulate=2),
    "sparse gradients": lambda: setup(small_buckets(Sparse())),
    "buffers": lambda: setup(DDP(Centred()), evaluates=True),
    "fp16 hook": lambda: setup(with_hook(default_hooks.fp16_compress_hook)),
    "PowerSGD": power_sgd,
    "hooks that count": counting_hooks,
    "a hook that does not average": local_gradients,
    "two wrappers": two_wrappers,
    "subgroups": in_subgroups,
    "bare model in state": lambda: hidden(DDP),
    "compiled": lambda: hidden(lambda bare: torch.compile(DDP(bare), backend="eager")),
    "in an object": in_an_object,
    "frozen heap": frozen_heap,
    "replaced": replaced,
    "warmed up": lambda: setup(small_buckets(), warms_up=True),
}


def train(folder, build, die_at=None):
    """Returns the weights. With no folder, traincore takes no part."""
    torch.manual_seed(0)
    options = vars(built := build())
    model, accumulate = built.model, options.get("accumulate", 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    if options.get("warms_up"):
        model(torch.ones(1, 24)).sum().backward()
        optimizer.zero_grad()
    state, plugins = built.state | {"optimizer": optimizer}, {"checkpoint": {"every_steps": 1}}
    run = folder and traincore.Run(folder, state=state, plugins=plugins)
    with suppress(InterruptedError), run or nullcontext():
        steps = (n for n in range(STEPS)) if options.get("replays") else range(STEPS)
        for step in run.train(steps) if run else steps:
            if step == die_at:
                run.checkpoints()
                dist.barrier()
                raise InterruptedError
            syncs = (step + 1) % accumulate == 0
            with nullcontext() if syncs else model.no_sync():
                model(torch.randn(4, 24)).square().mean().backward()
            if syncs:
                optimizer.step()
                optimizer.zero_grad(set_to_none=not options.get("zeroes"))
            if options.get("evaluates"):
                with torch.no_grad():
                    model(torch.randn(4, 24))
    return [each.tolist() for each in model.parameters()]


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts = []
        logging.getLogger("traincore").addHandler(self)

    def emit(self, record):
        self.texts.append(record.getMessage())

    def take(self):
        texts, self.texts = self.texts, []
        return [text for text in texts if "InterruptedError" not in text]


def resume_each(rank, folder, names):
    """For each set-up, whether two resumes led to the plain loop's weights, and the warnings."""
    found, warnings = {}, Warnings()
    for name in names:
        expected = train(None, build := SETUPS[name])
        for step in (2 if name == "static graph" else 1, 3):
            train(folder / name, build, step)
        found[name] = train(folder / name, build) == expected, warnings.take()
    return found


def inexact_resumes(rank, folder):
    """For each resume that cannot be exact, whether it was, and the warnings."""
    found, warnings = {}, Warnings()

    def resume(name, before, after, step=3):
        train(folder / name, before, step)
        found[name] = train(folder / name, after) == train(None, before), warnings.take()

    resume("static", SETUPS["static graph"], SETUPS["static graph"], step=1)
    resume("other buckets", SETUPS["several buckets"], SETUPS["default"])
    resume("views", views_that_are_never_rebuilt, views_that_are_never_rebuilt)
    compat._REDUCER_METHODS += ("_gone",)
    resume("other torch", SETUPS["several buckets"], SETUPS["several buckets"])
    return found
