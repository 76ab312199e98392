"""Training's wait for a save: 512 MiB with `overlap`, and 100,000 small tensors."""

import itertools
from collections import deque
from contextlib import contextmanager

import torch
from torch import nn

import traincore
from benchmarks.harness import compare, one_thread, scratch, seconds

SMALL_TENSORS = 100_000


@contextmanager
def saver(state, **options):
    """Gives a function that saves at a boundary, calls `then`, and returns the boundary's time."""
    plugins = {"checkpoint": {"every_epochs": None, "keep_last": 1, **options}}
    with scratch() as folder, traincore.Run(folder, state=state, plugins=plugins) as run:
        steps = run.train(itertools.count())
        next(steps)

        def save(then=lambda: 0):
            run.request_checkpoint()
            waited = seconds(next, steps) + then()
            run.checkpoints()
            return 1e3 * waited

        yield save
        run.request_stop(save=False)
        list(steps)


def overlap():
    """The next step's update writes one element of each tensor, so that its time is all waiting."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(32)))
    tensors = list(model.state_dict().values())
    copies = [torch.zeros_like(tensor) for tensor in tensors]

    def update():
        return seconds(lambda: [tensor[0, 0].add_(1) for tensor in tensors])

    def step():
        model(torch.ones(4, 2048)).sum().backward()
        model.zero_grad()
        return update()

    state = {"model": model}
    with one_thread(), saver(state) as plain, saver(state, overlap=True) as overlapped:
        rivals = {
            "one copy in memory": lambda _: 1e3 * seconds(torch._foreach_copy_, copies, tensors),
            "traincore": lambda _: plain(step),
            "`overlap=True`": lambda _: overlapped(step),
            "`overlap=True`, and a write to every tensor at once": lambda _: overlapped(update),
        }
        compare("512 MiB: training's wait, at the save and in the update", "ms", rivals)


def transition():
    return torch.randn(8), torch.tensor(1), torch.randn(()), torch.randn(8), torch.tensor(False)


def small_states(count):
    yield "parameters in one list", nn.ParameterList(torch.randn(16) for _ in range(count))
    yield "parameters, two to a layer", nn.Sequential(*(nn.Linear(4, 4) for _ in range(count // 2)))
    yield "a replay buffer of tuples", {"rows": deque(transition() for _ in range(count // 5))}
    rows = (dict(zip("sarnd", transition(), strict=True)) for _ in range(count // 5))
    yield "a replay buffer of dicts", {"rows": list(rows)}


def small_tensors(title, entry):
    def torch_save(folder):
        torch.save(entry.state_dict() if isinstance(entry, nn.Module) else entry, folder / "file")

    with saver({"entry": entry}) as save:
        save()  # the step after a run's first save chooses the tensors for the check of resumes
        rivals = {
            "`torch.save`": lambda folder: 1e3 * seconds(torch_save, folder),
            "traincore": lambda _: save(),
        }
        compare(f"{SMALL_TENSORS:,} tensors, {title}: training's wait", "ms", rivals)


def main():
    overlap()
    for title, entry in small_states(SMALL_TENSORS):
        small_tensors(title, entry)
