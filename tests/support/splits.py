"""The common ways to split a model over ranks, each as a job that builds and steps it."""

import os
import signal
import warnings
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import traincore

STEPS = 6
WIDTH = 40  # a weight is then larger than the sample that ranks compare first
SETUPS = {}
FREEZES_A_LAYER = False


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    data_rank: int = field(default_factory=dist.get_rank)
    state: dict | None = None
    backward: object = None
    prefix: str = ""
    """What this rank's keys have in front in the whole model."""

    def __post_init__(self):
        self.state = self.state or {"model": self.model, "optimizer": self.optimizer}

    def step(self, step, same_data):
        generator = torch.Generator().manual_seed(step + (0 if same_data else 99 * self.data_rank))
        x = torch.randn(8, WIDTH, generator=generator)
        if self.backward:
            self.backward(x)
        else:
            (self.model(x) - x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def checksums(self):
        """Of this rank's part, which is quicker than `weights`."""
        parts = (getattr(each, "to_local", each.detach)() for each in self.model.parameters())
        return [zlib.crc32(each.detach().clone().numpy()) for each in parts]

    def weights(self):
        """The whole model's, as torch gathers them."""
        is_flat = isinstance(self.model, FullyShardedDataParallel)
        own = getattr(self.model, "module", self.model) if not is_flat else self.model
        everyones = [None] * dist.get_world_size()
        whole = {
            self.prefix + key: (
                each.full_tensor() if hasattr(each, "full_tensor") else each
            ).tolist()
            for key, each in own.state_dict().items()
        }
        dist.all_gather_object(everyones, whole)
        return {key: value for each in reversed(everyones) for key, value in each.items()}


def setup(build):
    SETUPS[build.__name__] = build
    return build


def network():
    layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)]
    layers[2].requires_grad_(not FREEZES_A_LAYER)
    return nn.Sequential(*layers, nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH))


def adam(model):
    # A large epsilon, so that rounding in a gradient near zero does not grow into a whole step.
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, foreach=False)


@cache
def mesh(**sizes):
    """A size of -1 takes the ranks that are left."""
    shape = torch.empty(dist.get_world_size()).view(*sizes.values()).shape
    return init_device_mesh("cpu", tuple(shape), mesh_dim_names=tuple(sizes))


def ddp(model, group=None):
    return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)


def tensor_parallel(over):
    return parallelize_module(network(), over, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@setup
def tp():
    model = tensor_parallel(mesh(tp=-1))
    return Job(model, adam(model), data_rank=0)


@setup
def fsdp2_over_tp():
    meshes = mesh(dp=2, tp=-1)
    model = fully_shard(tensor_parallel(meshes["tp"]), mesh=meshes["dp"])
    return Job(model, adam(model), meshes["dp"].get_local_rank())


@setup
def hsdp():
    model = fully_shard(network(), mesh=mesh(replicate=-1, shard=2))
    return Job(model, adam(model))


def pipeline(wrap, stages=2, renumber=False):
    """Real stages: each sends its output on, and gets its gradient back."""
    meshes, model = mesh(pp=stages, dp=-1), network()
    stage, group = meshes["pp"].get_local_rank(), meshes["pp"].get_group()
    if stages == 2:
        if renumber:
            model = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in "ab"][
                stage
            ]
        else:
            model = model[3:] if stage else model[:3]
    model = wrap(model, meshes["dp"])

    def backward(x):
        passed = torch.empty_like(x)
        if stage:
            dist.recv(passed, group=group, group_src=0)
            (model(passed.requires_grad_()) - x).square().mean().backward()
            dist.send(passed.grad, group=group, group_dst=0)
        else:
            dist.send((output := model(x)).detach(), group=group, group_dst=1)
            dist.recv(passed, group=group, group_src=1)
            output.backward(passed)

    prefix = f"rank{dist.get_world_size() // 2}." if renumber and stage else ""
    data_rank = meshes["dp"].get_local_rank()
    return Job(model, adam(model), data_rank, None, backward if stages == 2 else None, prefix)


def sharded(model, over):
    return fully_shard(model, mesh=over)


SETUPS["sharded_stages"] = partial(pipeline, sharded)
SETUPS["ddp_stages"] = partial(pipeline, lambda model, over: ddp(model, over.get_group()))
SETUPS["stages_with_the_same_names"] = partial(pipeline, sharded, renumber=True)
ONE_STAGE = partial(pipeline, sharded, stages=1)


@setup
def interleaved_stages():
    """torch's own schedule, with two stages on each rank."""
    meshes, layers = mesh(pp=2, dp=-1), [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    first, group = meshes["pp"].get_local_rank(), meshes["pp"].get_group()
    model = nn.ModuleDict({str(i): sharded(layers[i], meshes["dp"]) for i in (first, first + 2)})

    def stage(index):
        x, y = (torch.zeros(4, WIDTH, requires_grad=each) for each in (index > 0, True))
        return PipelineStage(model[str(index)], index, 4, torch.device("cpu"), x, y, group=group)

    schedule = ScheduleInterleaved1F1B([stage(first), stage(first + 2)], 2, nn.MSELoss())

    def backward(x):
        schedule.step(target=x) if first else schedule.step(x)

    return Job(model, adam(model), meshes["dp"].get_local_rank(), backward=backward)


class SharedMomentum(torch.optim.Optimizer):
    """As distributed Muon does, a rank updates its own parameters and sends them to the others."""

    @torch.no_grad()
    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            owner = index % dist.get_world_size()
            if owner == dist.get_rank() and parameter.requires_grad:
                momentum = self.state[parameter].setdefault("m", torch.zeros_like(parameter))
                parameter.sub_(momentum.mul_(0.9).add_(parameter.grad), alpha=0.1)
            dist.broadcast(parameter.data, owner)


@setup
def muon():
    model = ddp(network())
    return Job(model, SharedMomentum(model.parameters(), {"lr": 1}))


@setup
def zero():
    model = ddp(network())
    parameters = list(model.parameters())
    groups = [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.02}]
    return Job(model, ZeroRedundancyOptimizer(groups, torch.optim.Adam, lr=0.01, eps=1e-3))


def in_wrapper(job):
    """As torch's tutorial has it, but only a closure knows the model. Each call is a collective."""

    class App:
        def state_dict(self):
            dist.barrier()
            model, optimizer = get_state_dict(job.model, job.optimizer)
            return {"model": model, "optimizer": optimizer}

        def load_state_dict(self, state):
            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(job.model, job.optimizer, **parts)

    job.state = {"app": App()}
    return job


SETUPS["wrapper"] = lambda: in_wrapper(fsdp2_over_tp())
SETUPS["wrapped_stages"] = lambda: in_wrapper(pipeline(sharded))


@setup
def wrapped_ddp():
    model = DistributedDataParallel(network())
    return in_wrapper(Job(model, adam(model)))


def fsdp1(**options):
    bare = network()
    model = FullyShardedDataParallel(bare, device_id=torch.device("cpu"), **options)
    return Job(model, adam(model))


SETUPS["fsdp1"] = partial(fsdp1, use_orig_params=True)
SETUPS["fsdp1_flat"] = partial(
    fsdp1,
    auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
    sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,
)


SETUPS["wrapped_fsdp1"] = lambda: in_wrapper(SETUPS["fsdp1"]())


def build(name):
    torch.manual_seed(0)
    return ONE_STAGE() if name == "one_stage" else SETUPS[name]()


def train(
    jobs,
    folder=None,
    *,
    same_data=False,
    kill=None,
    checkpoint=None,
    extra=(),
    result=Job.weights,
    **options,
):
    """Train the jobs in one run, or with no folder in a plain loop. Returns their weights."""
    state = {
        entry if len(jobs) == 1 else f"{name}_{entry}": thing
        for name, job in jobs.items()
        for entry, thing in job.state.items()
    }
    plugins = {"checkpoint": {"every_steps": 2, "monitor": "train/x"} | (checkpoint or {})}
    plugins |= dict(extra)
    run = folder and traincore.Run(folder, state=state, plugins=plugins, **options)
    torch.manual_seed(dist.get_rank())
    with run or nullcontext():
        for step in run.train(range(STEPS)) if run else range(STEPS):
            for job in jobs.values():
                job.step(step, same_data)
            if run:
                run.log({"x": step})
            if kill == (dist.get_rank(), step):
                run.checkpoints()
                os.kill(os.getpid(), signal.SIGKILL)
    return {name: result(job) for name, job in jobs.items()}


def train_together(rank, folder, options):
    warnings.simplefilter("ignore")
    return train({name: build(name) for name in SETUPS}, folder, **options)


def train_large_and_partly_frozen(rank, folder, options):
    """A shard is then large enough to be copied during the next step."""
    global WIDTH, FREEZES_A_LAYER
    WIDTH, FREEZES_A_LAYER = 384, True
    return train_together(rank, folder, options | {"result": Job.checksums})


def train_each(rank, root, folders, options):
    """`folders` maps a folder to the set-up that trains in it. A refusal gives its text."""
    warnings.simplefilter("ignore")
    found = {}
    for folder, name in folders.items():
        job = build(name)
        before = job.weights()
        try:
            found[folder] = train({name: job}, root and root / folder, **options)[name]
        except traincore.StateError as error:
            found[folder] = str(error) if job.weights() == before else "changed"
    return found
