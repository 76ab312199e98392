"""One model, split over four ranks in many ways and watched by the monitor."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import traincore
from support import splits
from support.recording import Sink

STEPS = 3
MONITOR = {"every": 1, "histograms_every": 1}


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


class Network(nn.Module):
    """Its two halves have a loss each, so that pipeline stages need not send each other any."""

    def __init__(self, halves="ab", names=None):
        torch.manual_seed(0)
        blocks = {name: nn.Sequential(Block(), nn.Linear(6, 1)) for name in "ab"}
        super().__init__()
        for name, half in zip(names or halves, halves, strict=True):
            self.add_module(name, blocks[half])

    def forward(self, x):
        return sum((half(x) - x[..., :1]).square().mean() for half in self.children())


def mesh_of(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"*.0.1": ColwiseParallel(), "*.0.3": RowwiseParallel()})


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, foreach=False)


class SharedUpdates(torch.optim.Adam):
    """As in distributed Muon, each rank updates some parameters and sends them to the others."""

    def __init__(self, parameters):
        self.all = list(parameters)
        super().__init__(self.all[dist.get_rank() :: 4], 0.01)
        self.register_step_post_hook(self.share)

    def share(self, *_):
        for index, each in enumerate(self.all):
            dist.broadcast(each.data, index % 4)


# A set-up returns the model, which of how many parts of a batch it takes, and maybe an optimizer.


def ddp(rank):
    return DistributedDataParallel(Network()), (rank, 4)


def fsdp2(rank):
    return fully_shard(Network(), mesh=init_device_mesh("cpu", (4,))), (rank, 4)


def copies_of_tensor_parallel(rank):
    return tensor_parallel(Network(), mesh_of("copy", "tp")["tp"]), (0, 1)


def sequence_parallel(rank):
    class Split(nn.Module):
        def forward(self, x):
            return x.chunk(4, dim=1)[rank]

    plan = {
        "*.0.0": SequenceParallel(),
        "*.0.1": ColwiseParallel(input_layouts=Shard(1)),
        "*.0.3": RowwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(Network(), init_device_mesh("cpu", (4,)), plan)
    for half in model.children():
        half.insert(0, Split())
    return model, (0, 1)


def fsdp2_over_tensor_parallel(rank):
    mesh = mesh_of("dp", "tp")
    return fully_shard(tensor_parallel(Network(), mesh["tp"]), mesh=mesh["dp"]), (rank // 2, 2)


def replicated_stages_with_the_same_names(rank):
    stage = Network("ab"[rank // 2], names="a")
    group = mesh_of("pp", "dp")["dp"].get_group()
    return DistributedDataParallel(stage, process_group=group), (rank % 2, 2)


def a_frozen_stage(rank):
    return Network("ab"[rank % 2] if rank < 2 else "a").requires_grad_(rank < 2), (0, 1)


def muon(rank):
    return *ddp(rank), SharedUpdates


def hybrid_fsdp1(rank):
    model = FullyShardedDataParallel(
        Network(),
        device_id=torch.device("cpu"),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=mesh_of("replicate", "shard"),
    )
    return model, (rank, 4)


# Those that `splits` lacks.
SETUPS = [
    ddp,
    fsdp2,
    copies_of_tensor_parallel,
    sequence_parallel,
    replicated_stages_with_the_same_names,
    a_frozen_stage,
    muon,
    hybrid_fsdp1,
]


def backward(model, step, part=0, parts=1):
    x = torch.linspace(-1, 9 + step, 192).sin().reshape(8, 4, 6)
    if (loss := model(x.chunk(parts)[part])).requires_grad:
        loss.backward()
    return loss


def single_process_norms():
    optimizer, norms = adam((model := Network()).parameters()), []
    for step in range(STEPS):
        backward(model, step)
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
        optimizer.step()
        model.zero_grad()
    return norms


def train(folder, model, share, make_optimizer=adam, *, monitor=MONITOR, state=None, **options):
    """Returns the norms in the records, and those that this rank saw."""
    optimizer, sink, seen = make_optimizer(model.parameters()), Sink(), []
    state = {"model": model, "optimizer": optimizer} if state is None else state
    plugins = [sink, {"monitor": monitor, "checkpoint": False}]
    with traincore.Run(folder, state=state, plugins=plugins, **options) as run:
        for step in run.train(range(STEPS)):
            seen += [run.metrics.get("train/grad_norm")] if step else []
            run.log({"loss": backward(model, step, *share)})
            optimizer.step()
            model.zero_grad()
    return [each.values.get("grad_norm") for each in sink.records if each.phase == "train"], seen


def every_setup(rank, folder):
    return {each.__name__: train(folder / each.__name__, *each(rank)) for each in SETUPS}


def every_resumable_split(rank, folder):
    """For each, the norms in the records, those that this rank saw, and a single process's."""
    found = {}
    for name in splits.SETUPS:
        job, sink, seen, expected = splits.build(name), Sink(), [], []
        plugins = [sink, {"monitor": MONITOR, "checkpoint": False}]
        with traincore.Run(folder / name, state=job.state, plugins=plugins) as run:
            for step in run.train(range(STEPS)):
                seen += [run.metrics["train/grad_norm"]] if step else []
                expected.append(norm_of_whole_model(job.weights(), step))
                job.step(step, same_data=True)
                run.log({"loss": 0})
        recorded = [each.values["grad_norm"] for each in sink.records if each.phase == "train"]
        found[name] = recorded, seen, expected
    return found


def norm_of_whole_model(weights, step):
    """With no collective and no `DTensor`."""
    model = splits.network()
    if weights.keys() == {f"{index}.{key}" for index in range(4) for key in ("weight", "bias")}:
        model = nn.Sequential(*(nn.Linear(splits.WIDTH, splits.WIDTH) for _ in range(4)))
    elif weights.keys() != model.state_dict().keys():  # two stages that have the same names
        stages = [(nn.Linear(splits.WIDTH, splits.WIDTH), nn.LayerNorm(splits.WIDTH)) for _ in "ab"]
        model = nn.Sequential(*stages[0], *stages[1])
        order = sorted(weights, key=lambda name: name.replace("weight", "a"))
        weights = dict(zip(model.state_dict(), map(weights.get, order), strict=True))
    model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    x = torch.randn(8, splits.WIDTH, generator=torch.Generator().manual_seed(step))
    (model(x) - x).square().mean().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


def untrained_zeros(rank, folder):
    """Shards with one name that are all zeros, as LoRA's are while the rate warms up from 0."""
    model = nn.ParameterList([torch.zeros(100)])
    with traincore.Run(folder, state={"model": model}, plugins={"monitor": MONITOR}) as run:
        for _ in run.train([0]):
            run.log({"loss": (loss := model[0][0] * (3 + rank))})
            loss.backward()
            torch.optim.SGD(model.parameters(), 0).step()
    return run.metrics["train/grad_norm"]


def loss_on_the_last_stage(rank, folder):
    plugins = {"monitor": {"losses": ["loss", "missing"]}}
    for name, max_steps in {"whole": None, "stopped": 1}.items():
        with traincore.Run(folder / name, plugins=plugins, max_steps=max_steps) as run:
            for _ in run.epochs(1):
                for _ in run.train(range(2)):
                    run.log({"loss": 1} if rank else {})


def odd_uses(rank, folder):
    def own_run(name, setup):
        return train(folder / f"{name} {rank}", *setup(rank), local=True)[0]

    return {
        "ddp, on rank 0": train(folder / "a", *ddp(rank), monitor=not rank and MONITOR)[0],
        "ddp, other steps": train(folder / "b", *ddp(rank), monitor={"every": 1 + rank})[0],
        "no state": train(folder / "c", *fsdp2(rank), state={})[0],
        "local runs": own_run("d", fsdp2_over_tensor_parallel),
        "fsdp2, on rank 0": train(folder / "e", *fsdp2(rank), monitor=not rank and MONITOR)[0],
    }


def growing_model(rank, folder):
    """The norms of the ranks' own parameters, of which there are far more after the first step."""
    model, sink = nn.ParameterList([torch.tensor(float(rank))]), Sink()
    with traincore.Run(folder, state={"model": model}, plugins=[sink, {"monitor": MONITOR}]) as run:
        for added in run.train([0, 99]):
            model.extend(torch.tensor(float(rank)) for _ in range(added))
            run.log({"loss": (loss := sum(model))})
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    return [each.values["grad_norm"] for each in sink.records if each.phase == "train"]


def one_poisoned_shard(rank, folder):
    model, share = fsdp2(rank)
    optimizer = adam(model.parameters())
    plugins = {"monitor": {"non_finite": "stop"}, "checkpoint": {"every_steps": 1}}
    with traincore.Run(folder, state={"model": model}, plugins=plugins) as run:
        for step in run.train(range(9)):
            run.log({"loss": backward(model, step, *share)})
            optimizer.step()
            if (rank, run.step) == (2, 2):
                next(model.parameters()).detach().to_local().fill_(torch.nan)
    return str(run.outcome), run.step
