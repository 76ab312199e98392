"""The program that `ClientProcess` starts. It answers calls on a socket until its parent ends.

It is run by path, and imports little and nothing of traincore, so that it starts quickly.
A message is a pickle, preceded by its length.
"""

import gc
import os
import pickle
import signal
import sys
import threading
import time
from importlib import import_module

LENGTH_BYTES = 8
# A scheduler may signal every process of a job. The parent decides when this one is done.
IGNORED_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
_WATCH_INTERVAL = 0.05


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES) + data


def _main(target: str, parent: int) -> None:
    os.setsid()  # not every build of Python can do this in `posix_spawn`
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the parent blocked them until now
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    connection = os.dup(0)
    os.set_blocking(connection, True)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that an SDK cannot prompt
    del sys.argv[1:]
    try:
        _serve(target, connection)
    except (EOFError, ConnectionError):
        pass
    finally:
        _kill_group()


def _serve(target: str, connection: int) -> None:
    reader, writer = os.fdopen(connection, "rb"), os.fdopen(connection, "wb", closefd=False)

    def receive() -> bytes:
        if not (length := int.from_bytes(reader.read(LENGTH_BYTES))):
            raise EOFError
        return reader.read(length)

    sys.path[:] = pickle.loads(receive())
    client_arguments, client = receive(), None
    while True:
        request = receive()
        try:
            if client is None:
                client = _make_client(target, client_arguments)
            method, arguments = pickle.loads(request)
            reply = frame((getattr(client, method)(*arguments), None))
        except Exception as error:
            # The error itself might not unpickle, or might import the SDK into the parent.
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = frame((None, (f"{type(error).__name__}: {error}", builtin)))
        writer.write(reply)
        writer.flush()


def _make_client(target: str, arguments: bytes) -> object:
    module, _, name = target.rpartition(":")
    gc.disable()  # collecting slows the import of a large SDK
    try:
        if module.endswith(".py"):
            from importlib.util import module_from_spec, spec_from_file_location

            spec = spec_from_file_location("__client__", module)
            assert spec is not None
            assert spec.loader is not None
            sys.modules[spec.name] = loaded = module_from_spec(spec)
            spec.loader.exec_module(loaded)
        else:
            loaded = import_module(module)
    finally:
        gc.freeze()
        gc.enable()
    return getattr(loaded, name)(*pickle.loads(arguments))


def _watch(parent: int) -> None:
    # The socket cannot tell: a call may be running, and forked loader workers hold the other end.
    while os.getppid() == parent:
        time.sleep(_WATCH_INTERVAL)
    _kill_group()


def _kill_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
