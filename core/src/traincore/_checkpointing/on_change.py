"""`Run(on_change=)`: refusing or reporting what differs from the start that saved a checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from traincore._changes.detection import Change, SettingChanges
from traincore._changes.merging import differences, is_number, plain
from traincore._changes.settings import GROUPS
from traincore._folder.hparams import flatten_hparams, hparam_changes
from traincore._ranks.base import SingleProcess
from traincore._types.checkpoints import Snapshot
from traincore._types.errors import ConfigError
from traincore._utils.messages import logger, redact, warn

_SHOWN = 12
_RUN_LENGTH = re.compile(
    r"(^|\.)((n|num|max|total|train|training)_?)*(epochs?|(time)?steps|iters|iterations|updates)$",
    re.IGNORECASE,
)
_WARNING_ADVICE = (
    'To take them, pass on_change="apply" to Run. on_change="error" refuses such a start, and '
    'resume="restart" begins again from step 1.'
)
_ERROR_ADVICE = '\nChange them back, or use on_change="apply", resume="restart" or another folder.'
_NO_RECORD = (
    "The checkpoint does not record the settings that its run began with, so a change is seen only "
    "where an hparam, an initial_lr or one of torch's schedulers shows it."
)


class OnChange:
    """Compares one attempt's hparams, settings and recipe options with its checkpoint's."""

    def __init__(
        self,
        mode: str,
        hparams: dict[str, Any],
        ranks: SingleProcess,
        resumed: Snapshot | None = None,
        *,
        was_completed: bool = False,
    ) -> None:
        """`was_completed` tells that the attempt which saved `resumed` ran to the script's end."""
        self.has_applied = False
        """Whether the steps after the checkpoint will differ from the earlier attempt's."""
        self._mode = mode
        self._given = hparams
        self._saved_hparams = before = resumed.hparams if resumed else hparams
        self._hparam_lines: list[str] = []
        self._changed: dict[str, tuple[Any, Any]] = {}
        saved = None
        if resumed is not None:
            # Only rank 0's hparams were saved, and another rank's may hold its number.
            self._hparam_lines, self._changed = ranks.broadcast(
                "the start of the run", lambda: _compare_hparams(before, hparams)
            )
            saved = resumed.internal.get("settings")
        self._awaits_entries = resumed is not None and bool(resumed.internal["kept"]["added"])
        self._lacks_record = resumed is not None and saved is None
        record = None if self._lacks_record else saved["made"] if saved else {}
        self._settings = SettingChanges(record, self._changed, applies=mode == "apply")
        self._saved_options: list[dict[str, Any]] = saved["options"] if saved else []
        self._options: list[dict[str, Any]] = []
        self._option_lines: list[str] = []
        self._is_first_report = True
        self._reported: set[str] = set()
        # Otherwise the loop cannot tell another `accumulate` from one that varies by epoch.
        self._loop_names_accumulate = resumed is not None and (
            not resumed.ends_epoch or was_completed
        )

    def restore_and_compare(
        self, state: Mapping[str, Any], restore: Callable[[], object]
    ) -> set[str]:
        """Record the entries' settings, call `restore`, and return those with applied changes."""
        applied = self._settings.follow(state, restore)
        self.has_applied |= bool(applied)
        self._refuse_changes()
        return applied

    def note_options(self, recipe: str, options: Mapping[str, Any]) -> None:
        """Take the options of one call of a recipe. They are code, so the new ones are in force."""
        index = len(self._options)
        self._options.append({recipe: plain(options)})
        before = self._saved_options[index] if index < len(self._saved_options) else {}
        self._option_lines += [
            f"{path[0]}({path[1]}=): {old!r} -> {new!r}"
            for path, old, new in differences(before, self._options[index])
            if self._mode == "error" or path[1] != "accumulate" or not self._loop_names_accumulate
        ]
        self._refuse_changes()

    def state_dict(self) -> dict[str, Any]:
        return {"made": self._settings.record(), "options": list(self._options)}

    def hparams_in_force(self) -> dict[str, Any]:
        """The given hparams, but with the old value of each whose new one is not in force."""
        kept = [each for each in self._settings.changes if not each.is_in_force]
        names = {n for n, pair in self._changed.items() if any(c.explains(n, *pair) for c in kept)}
        return _with_old_values(self._given, self._saved_hparams, names)

    def report_if_complete(self) -> None:
        """Report at once, unless the script has yet to show what it does with a new value."""
        if not (self._awaits_entries or self._saved_options or self._settings.changes):
            self.report()

    def report(self) -> None:
        """Say what has not been said yet. After a step, it is known what the script sets itself."""
        if self._is_first_report:
            self._is_first_report = False
            self._settings.find_set_by_script()
        changes = self._settings.changes
        hparams = self._unreported(self._hparam_lines)
        kept = self._unreported(_lines(each for each in changes if not each.is_in_force))
        taken = self._unreported(_lines(each for each in changes if each.is_in_force))
        options = self._unreported(self._option_lines)
        parts = [
            _section("hparams differ from the checkpoint's:", hparams),
            _section(
                "These settings have changed, and the new values are in force:", taken + options
            ),
            _section(
                "These new values are not in force, because the saved ones were restored:", kept
            ),
        ]
        if kept:
            is_applying = self._mode == "apply"
            parts.append(
                'They need resume="restart", since the saved state depends on them.'
                if is_applying
                else _WARNING_ADVICE
            )
        if self._lacks_record and self._mode == "apply":
            parts += self._unreported([_NO_RECORD])
        if text := "\n".join(filter(None, parts)):
            text = text[0].lower() + text[1:]
            if hparams or kept or options or (taken and self._mode != "apply"):
                warn(text)
            else:
                logger.info("traincore: %s", redact(text))

    def close(self) -> None:
        self.report()
        self._settings.close()

    def _refuse_changes(self) -> None:
        if self._mode != "error":
            return
        longer = tuple(
            f"{name}: " for name, pair in self._changed.items() if _is_longer(name, *pair)
        )
        lines = [f"hparam {each}" for each in self._hparam_lines if not each.startswith(longer)]
        if lines := lines + _lines(self._settings.changes) + self._option_lines:
            self._reported |= {*self._hparam_lines, *lines}
            raise ConfigError(
                redact(
                    _section('These differ from the checkpoint\'s, and on_change="error":', lines)
                )
                + _ERROR_ADVICE
            )

    def _unreported(self, lines: list[str]) -> list[str]:
        new = [line for line in lines if line not in self._reported]
        self._reported.update(new)
        return new


def _compare_hparams(
    before: Mapping[str, Any], now: Mapping[str, Any]
) -> tuple[list[str], dict[str, tuple[Any, Any]]]:
    old, new = flatten_hparams(before), flatten_hparams(now)
    pairs = {name: (old[name], new[name]) for name in old if old[name] != new.get(name, old[name])}
    return hparam_changes(before, now), pairs


def _with_old_values(
    given: Mapping[str, Any], saved: Mapping[str, Any], names: set[str], prefix: str = ""
) -> dict[str, Any]:
    result = dict(given)
    for key in given.keys() & saved.keys():
        if prefix + key in names:
            result[key] = saved[key]
        elif isinstance(given[key], Mapping) and isinstance(saved[key], Mapping):
            result[key] = _with_old_values(given[key], saved[key], names, f"{prefix}{key}.")
    return result


def _is_longer(name: str, old: Any, new: Any) -> bool:
    """Whether the hparam only asks for more epochs or steps."""
    return bool(_RUN_LENGTH.search(name)) and is_number(old) and is_number(new) and new > old


def _lines(changes: Iterable[Change]) -> list[str]:
    """Schedulers keep copies of a rate, so each pair of values is shown at its first place only."""
    lines: dict[str, str] = {}
    for each in sorted(changes, key=lambda change: change.path[0] != GROUPS):
        if "_schedule_phases" not in each.path or not lines:  # OneCycleLR derives them
            lines.setdefault(repr((each.old, each.new)), str(each))
    return list(lines.values())


def _section(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "\n  ".join([title, *lines[:_SHOWN], *more]) if lines else ""
