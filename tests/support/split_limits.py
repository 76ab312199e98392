"""Split state that cannot be resharded, or cannot be saved at all."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import traincore
from support import splits
from support.splits import WIDTH, Job, mesh, network, train


def function_on_one_rank():
    return splits.build("tp").state | {"own": {"f": print if dist.get_rank() else None}}


def failure_before_a_collective():
    class Failing:
        def state_dict(self):
            return {"x": 1 // (1 - dist.get_rank())}

        def load_state_dict(self, state):
            pass

    return {"first": Failing()} | splits.build("wrapper").state


def pending_sum():
    return {"sums": {"x": DTensor.from_local(torch.ones(2), mesh(dp=-1), [Partial()])}}


def overlapped_zero():
    parameters = network().parameters()
    return {"zero": ZeroRedundancyOptimizer(parameters, torch.optim.Adam, overlap_with_ddp=True)}


def ddp_over_tp():
    meshes = mesh(dp=1, tp=-1)
    model = splits.tensor_parallel(meshes["tp"])
    return {"model": DistributedDataParallel(model, device_mesh=meshes["dp"])}


UNSAVABLE = [
    function_on_one_rank,
    failure_before_a_collective,
    pending_sum,
    overlapped_zero,
    ddp_over_tp,
]
ON_SEPARATE_DISKS = ["tp", "ddp_stages", "fsdp1"]


def refusal(folder, state):
    try:
        with traincore.Run(folder, state=state, plugins=["checkpoint"]):
            return "it started"
    except traincore.StateError as error:
        return str(error)


def refusals(rank, root):
    warnings.simplefilter("ignore")
    found = {each.__name__: refusal(root / each.__name__, each()) for each in UNSAVABLE}
    for name in ON_SEPARATE_DISKS:
        found[name] = refusal(root / f"{name} of rank {rank}", splits.build(name).state)
    return found


def eight_bits_under_fsdp2(rank, folder):
    """The weights when unbroken and when resumed, and the refusal on a mesh of another shape."""
    from torchao.optim import AdamW8bit

    def jobs(over):
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(WIDTH, 512), nn.Linear(512, WIDTH)), mesh=over)
        return {"job": Job(model, AdamW8bit(model.parameters(), 0.01))}

    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    unbroken = train(jobs(mesh(dp=-1)))["job"]
    train(jobs(mesh(dp=-1)), folder, max_steps=3)
    refused = refusal(folder, jobs(mesh(replicate=-1, shard=1))["job"].state)
    return unbroken, train(jobs(mesh(dp=-1)), folder)["job"], refused
