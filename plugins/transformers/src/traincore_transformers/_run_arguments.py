"""The arguments of the `Run`, made from `TrainingArguments` and `traincore={...}`."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from traincore import ConfigError, Run, join_name
from traincore_transformers._logs import evaluation_name

# These differ between two starts of one run, for example after its folder was moved.
_NOT_HPARAMS = {"output_dir", "logging_dir", "run_name", "local_rank", "resume_from_checkpoint"}


def checked(given: object) -> dict[str, Any]:
    """The value of `traincore=` as a dict, if `Run` takes each of its keys."""
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"traincore= is a {type(given).__name__}. Pass a mapping of the arguments of "
            "traincore.Run, such as {'extra_plugins': ['tensorboard']}."
        )
    known = [name for name in inspect.signature(Run).parameters if name != "folder"]
    for name in given:
        if name not in known:
            raise ConfigError(
                f"traincore= has the key {name!r}. The run's folder is output_dir, and the other "
                f"arguments are: {', '.join(known)}."
            )
    return dict(given)


def resume_argument(resume_from_checkpoint: str | Path | bool | None) -> str | Path:
    """`Run(resume=)` for the argument of `train`."""
    if not resume_from_checkpoint:
        return "auto"
    if resume_from_checkpoint is True:
        return "must"
    if (Path(resume_from_checkpoint) / "trainer_state.json").exists():
        raise ConfigError(
            f"{resume_from_checkpoint} was saved by the stock Trainer, and lacks what an exact "
            "resume needs. Finish that run with transformers.Trainer, or start a new one from its "
            "weights with from_pretrained."
        )
    return resume_from_checkpoint


def run_arguments(args: TrainingArguments, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave wins over what `args` implies, option by option."""
    hparams = {name: value for name, value in args.to_dict().items() if name not in _NOT_HPARAMS}
    arguments = {"folder": args.output_dir, "hparams": hparams, **given}
    plugins, extra = given.get("plugins"), given.get("extra_plugins") or []
    is_well_typed = _items(extra) or not extra
    if plugins is None and is_well_typed and not any(map(_names_checkpoint, _items(extra))):
        extra = ["checkpoint", *_items(extra)]
    options = _checkpoint_options(args)
    for key, choice in (("plugins", plugins), ("extra_plugins", extra)):
        arguments[key] = [_with_options(item, options) for item in _items(choice)] or choice
    return arguments


def _checkpoint_options(args: TrainingArguments) -> dict[str, Any]:
    """The Trainer asks for each save itself, so the plugin's own schedule is off."""
    limit = args.save_total_limit or 0
    options: dict[str, Any] = {"every_epochs": None, "every_seconds": None}
    if args.metric_for_best_model and "no" not in (args.save_strategy, args.eval_strategy):
        metric = args.metric_for_best_model.removeprefix("eval_")
        options["monitor"] = join_name(evaluation_name("eval"), metric)
        options["mode"] = "max" if args.greater_is_better else "min"
        limit -= limit > 1  # the best counts towards save_total_limit
    return options | {"keep_last": limit if limit > 0 else sys.maxsize}


def _items(choice: object) -> list[object]:
    """A choice of plugins as a list. One of a wrong type has no items, and `Run` refuses it."""
    if isinstance(choice, Mapping):
        return [choice] if choice else []
    return list(choice) if isinstance(choice, Sequence) and not isinstance(choice, str) else []


def _names_checkpoint(item: object) -> bool:
    return item == "checkpoint" or (isinstance(item, Mapping) and "checkpoint" in item)


def _with_options(item: object, options: Mapping[str, Any]) -> object:
    """Put these options under those that an item of a list of plugins gives `checkpoint`."""
    if not _names_checkpoint(item):
        return item
    named = item if isinstance(item, Mapping) else {"checkpoint": None}
    own = {} if named["checkpoint"] is None else named["checkpoint"]
    return {**named, "checkpoint": {**options, **own}} if isinstance(own, Mapping) else item
