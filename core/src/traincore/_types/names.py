"""Phases, and the full names of metrics.

A full name is `phase/name`, as in `val/loss`. A phase has no slash, but a name may have several.
"""

from traincore._types.errors import ConfigError


def is_evaluation(phase: str) -> bool:
    """Whether a phase is an evaluation. Every phase is, except `train`, `epoch` and `run`."""
    return phase not in ("train", "epoch", "run")


def join_name(phase: str, name: str) -> str:
    """The full name of a value that was logged in a phase."""
    return f"{phase}/{name}"


def split_name(full_name: str) -> tuple[str, str]:
    """The phase and the bare name. The bare name is empty if there is no slash."""
    phase, _, name = full_name.partition("/")
    return phase, name


def check_monitor(full_name: str, *, plugin: str, option: str = "monitor") -> None:
    """Raise `ConfigError` unless a plugin's option holds a metric's full name."""
    if not all(split_name(full_name)):
        raise ConfigError(
            f"Option {option!r} of plugin {plugin!r} is {full_name!r}. "
            "Give the metric's full name, with its phase, such as 'val/loss'."
        )
