"""The command line of `traincore check-resume`."""

import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from traincore import TraincoreError, redact
from traincore_check_resume._command.check import Check
from traincore_check_resume._command.launcher import Launcher
from traincore_check_resume._command.verdict import UncheckedError, VerdictError
from traincore_check_resume._plan import Limits

_COUNT = click.IntRange(min=2)


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--steps", type=_COUNT, default=100, help="End each run after this many steps.")
@click.option(
    "--epoch-batches", type=_COUNT, help="Leave each training pass after this many batches."
)
@click.option(
    "--evaluation-batches",
    type=_COUNT,
    default=100,
    help="Leave each evaluation after this many batches.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=300,
    metavar="SECONDS",
    help="Give up on a script that makes no progress for this long.",
)
@click.option(
    "--keep-plugin", multiple=True, metavar="NAME", help="Leave this sink or store on. Repeatable."
)
@click.option("--keep", is_flag=True, help="Keep the scratch folder, with the script's output.")
def check_resume(
    command: tuple[str, ...],
    steps: int,
    epoch_batches: int | None,
    evaluation_batches: int,
    timeout: float,
    keep_plugin: tuple[str, ...],
    keep: bool,
) -> None:
    """Run a script unbroken, then killed and resumed, and compare its state and history.

    Every run goes to a scratch folder, and no mirror, dashboard or channel hears of it.

    Exits with 0 if every resume is exact, with 1 if one is not, and with 2 if the script cannot
    be checked, as when it fails by itself or two unbroken runs already differ.
    """
    _exit_on_signals()
    scratch = Path(tempfile.mkdtemp(prefix="traincore-check-resume-")).resolve()
    limits = Limits(steps=steps, epoch_batches=epoch_batches, evaluation_batches=evaluation_batches)
    check = Check(
        Launcher(
            command=command,
            scratch=scratch,
            limits=limits,
            kept_plugins=list(keep_plugin),
            timeout=timeout,
        )
    )
    try:
        report, exit_code = check.run(), 0
    except VerdictError as verdict:
        report, exit_code = str(verdict), verdict.exit_code
    except TraincoreError as error:  # as when the script deletes its own folder
        report, exit_code = f"Cannot check: {error}", UncheckedError.exit_code
    finally:
        if keep:
            click.echo(f"The scratch folder is {scratch}", err=True)
        else:
            shutil.rmtree(scratch, ignore_errors=True)
    notes = "".join(f"\nNote: {note}" for note in check.notes)
    click.echo(redact(f"\n{report}\n{notes}".rstrip()))
    sys.exit(exit_code)


def _exit_on_signals() -> None:
    """Unwind, so that the script is killed. Left to click, Ctrl-C would exit with 1: not exact."""
    context = click.get_current_context()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            earlier = signal.signal(number, lambda received, _: sys.exit(128 + received))
            context.call_on_close(partial(signal.signal, number, earlier))
