"""Children that are forked from a process that has imported a slow library once."""

import importlib
import multiprocessing
from contextlib import contextmanager
from types import SimpleNamespace

from support import processes, ranks


def _serve(module, requests):
    importlib.import_module(module)
    processes._context = multiprocessing.get_context("fork")
    while True:
        size, name, arguments = requests.recv()
        function = getattr(importlib.import_module(module), name)
        if size is None:
            children = [processes.run_child(function, *arguments)]
        else:
            children = ranks.run_ranks(size, function, *arguments)
        requests.send([(child.code, child.output, child.result) for child in children])


class Launcher:
    """Calls a module's functions by name, so that the test's process need not import it."""

    def __init__(self, requests):
        self._requests = requests

    def run(self, name, *arguments):
        """Like `run_child`."""
        return self.run_ranks(None, name, *arguments)[0]

    def run_ranks(self, size, name, *arguments):
        self._requests.send((size, name, arguments))
        replies = self._requests.recv()
        return [SimpleNamespace(code=code, output=out, result=got) for code, out, got in replies]


@contextmanager
def launcher_for(module):
    ours, theirs = multiprocessing.Pipe()
    with processes.Child(_serve, module, theirs):
        theirs.close()
        yield Launcher(ours)
