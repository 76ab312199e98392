"""Looking at checkpoint folders, and the jobs that the checkpoint plugin's tests run elsewhere."""

import json
import math

import torch
import xxhash
from torch import nn

import traincore
from traincore_checkpoint import Checkpoints

_FIRST_RELEASE_FIELDS = (
    *("format_version", "name", "run_id", "step", "epoch", "ends_epoch", "time"),
    *("metrics", "scores", "hparams", "policy", "state", "files"),
)


def kept(folder):
    """Why each checkpoint of a run is kept, by step."""
    return {each.step: each.kept_for for each in Checkpoints().list_checkpoints(folder)}


def mirrored_steps(mirror, folder="checkpoints"):
    manifests = (mirror / folder).glob("*/manifest.json")
    return sorted(json.loads(path.read_text())["step"] for path in manifests)


def as_first_release(folder):
    """Rewrite the manifests of a run or a mirror with only the fields of the first release."""
    for path in folder.glob("checkpoints/*/manifest.json"):
        stored = json.loads(path.read_text())
        fields = {name: stored[name] for name in _FIRST_RELEASE_FIELDS}
        checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
        path.write_text(json.dumps(fields | {"checksum": checksum}, indent=1) + "\n")


def diverge_on_one_rank(rank, folder, steps):
    """Rank 0's shard has a mask from the start, and rank 1's overflows in step 3."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(2, 4)
    model.bias.data[0] = -math.inf
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    plugins = {"checkpoint": {"every_steps": 1, "keep_last": 1}}
    with traincore.Run(folder, state={"model": model}, plugins=plugins, max_steps=steps) as run:
        for _ in run.train(range(99)):
            if (rank, run.step) == (1, 3):
                model.weight.detach().to_local().fill_(math.inf)


def save_at_every_step(folder):
    """Runs until it is killed. The weights equal the step, and each step is the best so far."""
    model = nn.Linear(256, 256)
    options = {"every_steps": 1, "keep_last": 1, "monitor": "train/step", "mode": "max"}
    with traincore.Run(folder, state={"model": model}, plugins={"checkpoint": options}) as run:
        for _ in run.train(range(10**9)):
            with torch.no_grad():
                model.weight.fill_(run.step)
            run.log({"step": run.step})


def dtensor_facts(rank):
    """What the plugin's `_compat` says about a real `DTensor` on each of two ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from traincore_checkpoint._compat import is_dtensor, local_tensor

    tensor = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    is_live = local_tensor(tensor).data_ptr() == tensor.to_local().data_ptr()
    return is_dtensor(tensor), local_tensor(tensor).tolist(), is_live
