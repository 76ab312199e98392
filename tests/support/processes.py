"""Real processes for tests of kills and signals, forked from one that has imported torch."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "packaging.requirements",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "traincore._run.run",
        "traincore_checkpoint._plugin",
    ]
)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def _main(function, arguments, environment, results, output):
    os.environ.clear()  # the fork server has that of whichever test first needed it
    os.environ.update(environment)
    gc.freeze()  # or a collection, or a resume, would walk and so copy all that was imported
    os.setsid()  # so that a test can signal the whole group, as a scheduler does
    with open(output, "a") as file:  # noqa: PTH123
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit it ignored
    results.send(function(*arguments))


class Child:
    """Runs a function of an importable module. Use it with `with`, which ends its whole group."""

    def __init__(self, function, *arguments):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._results, sender = _context.Pipe(duplex=False)
        self._process = _context.Process(
            target=_main, args=(function, arguments, dict(os.environ), sender, self._output.name)
        )
        self._process.start()
        sender.close()
        self.pid = self._process.pid
        self.result = self.code = self.output = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        self._output.close()

    def wait(self, timeout=120):
        def has_ended():
            with suppress(EOFError):
                if self._results.poll():
                    self.result = self._results.recv()
            return self._process.exitcode is not None

        wait_until(has_ended, timeout)
        has_ended()
        self.code, self.output = self._process.exitcode, self._output.read()
        return self


def run_child(function, *arguments):
    with Child(function, *arguments) as child:
        return child.wait()


def run_script(source, *arguments):
    """For a `Child`: what `python -c` does, without its seconds of importing torch."""
    sys.argv[1:] = map(str, arguments)
    exec(source, {"__name__": "__main__"})
