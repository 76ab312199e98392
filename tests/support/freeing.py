"""Jobs that make a model and a run, drop them, and tell what is still in memory."""

import gc
import weakref
from contextlib import suppress

import torch
import torch._dynamo  # an optimizer would import it, and keep its caller's objects alive
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import traincore
from support.training import CrashError


def _step(run, model, optimizer, x):
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    run.log({"loss": loss})


def epochs(run, model, optimizer, loader):
    for _ in run.epochs(2):
        for x in run.train(loader):
            _step(run, model, optimizer, x)
        for x in run.evaluate(loader):
            run.log({"loss": x.sum()})


def own_loop(run, model, optimizer, loader):
    batches = run.add_loader("train", loader, cycle=True)
    while run.step < 6:
        x = next(batches)
        with run.train_step(x):
            _step(run, model, optimizer, x)


def crash(run, model, optimizer, loader):
    for x in run.train(loader):
        _step(run, model, optimizer, x)
        if run.step == 2:
            raise CrashError


def fit(run, model, optimizer, loader, **options):
    def loss_fn(model, x):
        return model(x).square().mean()

    options |= {"train": loader, "val": loader, "epochs": 2}
    traincore.fit(run, model=model, optimizer=optimizer, loss_fn=loss_fn, **options)
    traincore.evaluate(model, loss_fn, loader, run=run)


def fit_with_options(run, model, optimizer, loader):
    model[0].bias.requires_grad = False
    schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "schedule_on": "step"}
    fit(run, model, optimizer, loader, average_decay=0.9, accumulate=2, clip_norm=1, **schedule)


def dry_run(run, model, optimizer, loader):
    fit(run, model, optimizer, loader, dry_batches=1)


def _train(loop, folder, **options):
    layer = nn.Linear(2, 2)
    model = DistributedDataParallel(layer) if dist.is_initialized() else nn.Sequential(layer)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(torch.ones(8, 2), 2, shuffle=True)
    state = {"model": model, "optimizer": optimizer}
    with suppress(CrashError), traincore.Run(folder, state=state, **options) as run:
        loop(run, model, optimizer, loader)
    assert run.state.items() >= state.items()
    made = run.state | {"layer": layer, "weight": layer.weight, "loader": loader, "run": run}
    return {name: weakref.ref(each) for name, each in made.items()}


def left_behind(loop, folder, plugins):
    """For a start that stops and for its resume, what only the garbage collector could free."""
    gc.disable()
    try:
        starts = [_train(loop, folder, plugins=plugins, max_steps=steps) for steps in (3, None)]
        return [[name for name, each in made.items() if each() is not None] for made in starts]
    finally:
        gc.enable()


def left_behind_on_rank(_rank, *arguments):
    return left_behind(*arguments)
