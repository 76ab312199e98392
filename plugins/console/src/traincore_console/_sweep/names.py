"""From the names that a user typed to the columns that the runs have."""

from collections.abc import Iterable, Sequence

from traincore import ConfigError
from traincore_console._metric_names import metrics_named, unknown_name_error
from traincore_console._sweep.results import MODES, OWN_COLUMNS, Column, RunResult

_HPARAMS = "hparams."


class Names:
    """The hparams and the metrics that any of some runs has."""

    def __init__(self, runs: Sequence[RunResult]) -> None:
        self.hparams = list({name: None for run in runs for name in run.hparams})
        self.metrics = list({name: None for run in runs for name in run.logged})

    def matching(self, name: str) -> list[Column]:
        """A column of the table's own comes before an hparam, and that before any metric."""
        if name in OWN_COLUMNS:
            return [Column("own", name)]
        for hparam in name, name.removeprefix(_HPARAMS):
            if hparam in self.hparams:
                return [Column("hparam", hparam)]
        return [Column("metric", column) for column in metric_columns(name, self.metrics)]

    def one(self, name: str, action: str) -> Column:
        """`action` is for the error, such as `sort by`."""
        if len(found := self.matching(name)) == 1:
            return found[0]
        if found:
            choices = ", ".join(column.name for column in found)
            raise ConfigError(f"Cannot {action} {name!r}: it is ambiguous. Choose from: {choices}.")
        known = [*OWN_COLUMNS, *self.hparams, *self.metrics]
        raise unknown_name_error(f"Cannot {action} {name!r}.", name, known)


def metric_columns(pattern: str, logged: Iterable[str]) -> list[str]:
    """The metrics that a pattern stands for, each with the pattern's `:min` or `:max`."""
    stem, _, mode = pattern.rpartition(":")
    if mode in MODES and pattern not in logged:
        return [f"{name}:{mode}" for name in metrics_named(stem, logged)]
    return metrics_named(pattern, logged)
