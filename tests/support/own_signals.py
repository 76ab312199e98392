"""Jobs for a `Child` that has a use of its own for SIGUSR2, and sends itself one at step 2."""

import faulthandler
import signal

import traincore


def _with_python_handler():
    signal.signal(signal.SIGUSR2, lambda *_: print("heard", flush=True))


def _with_chaining_handler():
    def handle(number, frame):
        print("heard", flush=True)
        if callable(previous):
            previous(number, frame)

    previous = signal.signal(signal.SIGUSR2, handle)


USES = {
    "handler": (_with_python_handler, "heard"),
    "chaining handler": (_with_chaining_handler, "heard"),
    "faulthandler": (
        lambda: faulthandler.register(signal.SIGUSR2, all_threads=False),
        "in train_with",
    ),
}


def train_with(folder, use, is_set_before):
    set_up = USES[use][0]
    if is_set_before:
        set_up()
    with traincore.Run(folder) as run:
        if not is_set_before:
            set_up()
        for _ in run.train(range(4)):
            if run.step == 2:
                signal.raise_signal(signal.SIGUSR2)
    signal.raise_signal(signal.SIGUSR2)
    return run.step


def train_as_under_nohup(folder):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with traincore.Run(folder) as run:
        for _ in run.train(range(4)):
            signal.raise_signal(signal.SIGHUP)
    return run.step, signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGUSR2)
