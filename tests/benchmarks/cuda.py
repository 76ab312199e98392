"""Logging from a GPU, and training's wait for a checkpoint of its memory."""

import torch

import traincore
from benchmarks.harness import compare, report, scratch, seconds
from benchmarks.saving import model_of, run_of
from benchmarks.snapshots import saver

STEPS = 2000


def logging(device, shrink):
    matrix, count = torch.randn(2048 // shrink, 2048 // shrink, device=device), STEPS // shrink

    def loop(batches, use):
        for _ in batches:
            use((matrix @ matrix).mean())
        torch.get_device_module(device).synchronize()

    def ours(folder):
        with traincore.Run(folder, plugins=["csv"]) as run:
            loop(run.train(range(count)), lambda loss: run.log({"loss": loss}))

    def per_step(work):
        return lambda folder: seconds(work, folder) / count * 1e6

    rivals = {
        "no logging": per_step(lambda _: loop(range(count), id)),
        "traincore": per_step(ours),
        "`.item()`": per_step(lambda _: loop(range(count), torch.Tensor.item)),
    }
    compare("a step on the GPU", "µs", rivals)


def pinned_copier(model, device):
    pinned = [torch.empty(tensor.shape, pin_memory=tensor.is_cuda) for tensor in model]

    def copy():
        for target, tensor in zip(pinned, model, strict=True):
            target.copy_(tensor.detach(), non_blocking=True)
        torch.get_device_module(device).synchronize()

    return copy


def saving(device, shrink):
    model = model_of(64, (1 << 22) // shrink).to(device)
    copy = pinned_copier(model, device)
    figures = {"one copy to pinned memory": [], "traincore": []}
    with scratch() as folder, run_of(folder, model) as run:
        steps = run.train(range(7))
        next(steps)
        for _ in range(6):
            run.request_checkpoint()
            figures["traincore"].append(1e3 * seconds(next, steps))
            run.checkpoints()
            figures["one copy to pinned memory"].append(1e3 * seconds(copy))
        list(steps)
    report("1 GiB on the GPU: training's wait", "ms", {k: v[1:] for k, v in figures.items()})


def overlap(device, shrink):
    """Whole steps are timed, since under `overlap` it is the device that may wait."""
    model = model_of(32, (1 << 22) // shrink).to(device)
    tensors, copy = list(model.state_dict().values()), pinned_copier(model, device)
    matrix = torch.randn(8192 // shrink, 8192 // shrink, device=device)

    def step():
        for _ in range(4):
            matrix @ matrix
        torch._foreach_add_(tensors, 1)
        torch.get_device_module(device).synchronize()

    def added_by(save):
        return lambda _: save(lambda: seconds(step)) - 1e3 * seconds(step)

    state = {"model": model}
    with saver(state) as plain, saver(state, overlap=True) as overlapped:
        rivals = {
            "one copy to pinned memory": lambda _: 1e3 * seconds(copy),
            "traincore": added_by(plain),
            "`overlap=True`": added_by(overlapped),
        }
        compare("512 MiB on the GPU: time added to a step by a save", "ms", rivals)


def main():
    if not torch.cuda.is_available():
        print("\nThere is no CUDA device, so its benchmarks were not run.")
        return
    for benchmark in (logging, saving, overlap):
        benchmark("cuda", shrink=1)


def rehearse():
    """The same code, small and on the CPU. Its figures mean nothing."""
    for benchmark in (logging, saving, overlap):
        benchmark("cpu", shrink=128)
