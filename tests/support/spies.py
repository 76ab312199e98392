"""Plugins with every hook of the specifications, to see which are called."""

import threading

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import traincore
from traincore._plugins.hookspecs import FAMILIES, hooks_of
from traincore.testing._memory_store import MemoryStore


def spy(calls, *families):
    """A plugin with every hook of these families, which notes each call and its thread."""

    def implement(hook):
        return traincore.hookimpl(lambda self: calls.append((hook, threading.current_thread())))

    hooks = {hook: implement(hook) for name in families for hook in hooks_of(FAMILIES[name])}
    return type("Spy", (), hooks)()


def spying_store(calls):
    store, plugin = MemoryStore(), spy(calls, "control", "store")

    class Store(type(plugin)):
        @traincore.hookimpl
        def list_checkpoints(self, folder):
            return super().list_checkpoints() or store.list_checkpoints(folder)

        @traincore.hookimpl
        def load_checkpoint(self, path):
            return super().load_checkpoint() or store.load_checkpoint(path)

        @traincore.hookimpl
        def save_checkpoint(self, folder, snapshot):
            return super().save_checkpoint() or store.save_checkpoint(folder, snapshot)

    return Store()


def hooks_of_a_sharded_run(rank, folder):
    calls, mesh = [], init_device_mesh("cpu", (2,))
    state = {"parts": {"weight": DTensor.from_local(torch.ones(1), mesh, [Shard(0)])}}
    with traincore.Run(folder, state=state, plugins=[spying_store(calls)]) as run:
        list(run.train([0]))
    return {hook for hook, _ in calls}
