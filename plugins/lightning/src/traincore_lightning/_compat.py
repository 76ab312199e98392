"""All that relies on private names of Lightning. It was tested with lightning 2.6.6.

Lightning's own restart logic guesses how to go on from a checkpoint that a callback took in the
middle of a batch's bookkeeping, and it skips or repeats work. Nothing here turns that logic on.
The run saves only between batches, so the counters are put back just as they were.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import lightning
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng

from traincore import ConfigError

TESTED_VERSION = "2.6.6"

_EPOCH_LOOP = "fit_loop.epoch_loop"
_VAL_LOOP = f"{_EPOCH_LOOP}.val_loop"

# Each is a path from the trainer.
_PROGRESS = (
    "fit_loop.epoch_progress",
    f"{_EPOCH_LOOP}.batch_progress",
    f"{_EPOCH_LOOP}.scheduler_progress",
    f"{_EPOCH_LOOP}.automatic_optimization.optim_progress",
    f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress",
    f"{_VAL_LOOP}.batch_progress",
)
_TRAIN_RELOAD = "fit_loop._last_train_dl_reload_epoch"
_VAL_RELOAD = f"{_VAL_LOOP}._last_val_dl_reload_epoch"
_COUNTERS = (
    *(_TRAIN_RELOAD, _VAL_RELOAD, f"{_EPOCH_LOOP}._batches_that_stepped", f"{_VAL_LOOP}._has_run"),
    *("_logger_connector._first_loop_iter", "_logger_connector._current_fx"),
)
_MAPPINGS = (
    f"{_VAL_LOOP}._seen_batches_per_dataloader",
    *(f"_logger_connector._{kind}_metrics" for kind in ("callback", "logged", "progress_bar")),
)
_OTHER_NAMES = {
    "": "_run_sanity_check _val_check_time_interval callbacks datamodule",
    "fit_loop.": "_load_combined_loader_states _combined_loader _data_fetcher _can_stop_early run "
    "setup_data reset on_run_start on_advance_start on_advance_end on_iteration_done on_run_end",
    f"{_EPOCH_LOOP}.": "_broadcast_sigterm_tensor _num_ready_batches_reached _should_accumulate "
    "_on_before_fetch _on_after_fetch _results.update_metrics reset on_run_start advance "
    "on_advance_end on_iteration_done",
    f"{_VAL_LOOP}.": "_combined_loader _results.update_metrics run reset setup_data",
    "_logger_connector.": "on_batch_start reset_results",
    "_checkpoint_connector.": "restore_training_state",
    "_signal_connector.": "_sigterm_notifier_fn register_signal_handlers",
}
_RESULT_FIELDS = (
    "cumulated_batch_size",
    "has_reset",
    "_forward_cache",
    "_computed",
    "_update_count",
)
_CHECKPOINT_FIELDS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


def _missing(names: str) -> ConfigError:
    return ConfigError(
        f"traincore_lightning relies on {names}, which lightning {lightning.__version__} does not "
        f"have. Install lightning=={TESTED_VERSION}, or a newer core-plugin-lightning."
    )


try:
    from lightning.pytorch.trainer.connectors.logger_connector.result import (
        _Metadata,
        _ResultMetric,
        _Sync,
    )
except ImportError as error:
    raise _missing("the classes of logger_connector.result") from error


def check_private_names(trainer: Trainer) -> None:
    """Raise before any training if this version of Lightning lacks one of them."""
    others = [owner + name for owner, names in _OTHER_NAMES.items() for name in names.split()]
    missing = [] if hasattr(Trainer, "_run") else ["Trainer._run"]
    for path in (*_PROGRESS, *_COUNTERS, *_MAPPINGS, *others):
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            missing.append(f"Trainer.{path}")
    if missing:
        raise _missing(", ".join(missing))


def callbacks_of(trainer: Any) -> list[Callback]:
    return list(trainer.callbacks)


def datamodule_of(trainer: Any) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[no-any-return]


def progress_as_in_checkpoints(trainer: Trainer) -> dict[str, Any]:
    """The counters under a Lightning checkpoint's key `loops`."""
    states = {path: attrgetter(path)(trainer).state_dict() for path in _PROGRESS}
    return {"fit_loop": {path.removeprefix("fit_loop."): state for path, state in states.items()}}


def set_root_folder(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder


def is_trial(trainer: Any) -> bool:
    """Whether this `fit` is no real training: a `fast_dev_run`, or a search of the `Tuner`."""
    is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    return is_tuning or bool(trainer.fast_dev_run)


def validates_by_the_clock(trainer: Any) -> bool:
    return trainer._val_check_time_interval is not None


def save_intervals(callback: ModelCheckpoint) -> tuple[int, int, timedelta | None]:
    """Its `every_n_train_steps`, `every_n_epochs` and `train_time_interval`."""
    return callback._every_n_train_steps, callback._every_n_epochs, callback._train_time_interval


class TrainerWithFitContext(Trainer):
    """A trainer with a context around each `fit`, inside the process that a launcher started."""

    def _around_fit(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_fit() if self.state.fn == TrainerFn.FITTING else nullcontext():
            return super()._run(*args, **kwargs)


class FitListener(Protocol):
    """What `FitLoops` calls in place of Lightning's methods, or beside them."""

    def open(self) -> None:
        """The run is needed from here on. This may come several times."""

    def restore_training_state(self, from_ckpt_path: Callable[[], None]) -> None: ...

    def run_sanity_check(self, check: Callable[[], None]) -> None: ...

    def run_training(self) -> None: ...

    def run_validation(self, validate: Callable[[], Any]) -> Any: ...

    def set_up_training_data(self, set_up: Callable[[], None]) -> None: ...

    def stand_ins(self, phase: str, loaders: Sequence[Any]) -> Sequence[Any]: ...

    def on_training_batch(self, batch: object) -> None:
        """A batch has been fetched, and no hook of it has run."""

    def on_log(self, name: str, value: torch.Tensor, weight: int) -> None: ...

    def on_results(self, reduced: dict[str, torch.Tensor], names: set[str]) -> None:
        """An epoch or a validation ends. `reduced` has the values that are no weighted means."""


class FitLoops:
    """Lightning's fit, epoch and validation loops, run one stage at a time."""

    def __init__(self, trainer: Any, listener: FitListener) -> None:
        self._trainer = trainer
        self._listener = listener
        self._fit = trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._val = self._epoch.val_loop
        self._swaps = ExitStack()
        self._register_handlers = trainer._signal_connector.register_signal_handlers

    # Taking over

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Replace methods of this one trainer's parts, which may be of the user's own classes."""
        trainer, listener = self._trainer, self._listener
        signals, logs = trainer._signal_connector, trainer._logger_connector
        patches: list[tuple[object, str, Callable[..., Any]]] = [
            (trainer._checkpoint_connector, "restore_training_state", self._restore_training_state),
            (trainer, "_run_sanity_check", listener.run_sanity_check),
            (self._fit, "run", lambda _: listener.run_training()),
            (self._fit, "setup_data", self._setup_data),
            (self._fit, "_load_combined_loader_states", self._before_first_iter),
            (self._val, "run", listener.run_validation),
            (self._val, "reset", self._reset_validation),
            (self._epoch._results, "update_metrics", self._update_training_result),
            (self._val._results, "update_metrics", self._update_validation_result),
            (logs, "on_batch_start", self._on_batch_start),
            (logs, "reset_results", self._reset_results),
            # The run handles SIGTERM, and tells the other ranks of it.
            (signals, "register_signal_handlers", _do_nothing),
            (signals, "_sigterm_notifier_fn", _do_nothing),
            (self._epoch, "_broadcast_sigterm_tensor", _do_nothing),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(patch(owner, name, replacement))
            yield

    def register_signal_handlers(self) -> None:
        """Call before the run installs its own. On SLURM, one of Lightning's requeues the job."""
        self._register_handlers()

    def _restore_training_state(self, original: Callable[[], None]) -> None:
        self._listener.restore_training_state(original)

    def _setup_data(self, original: Callable[[], None]) -> None:
        self._listener.open()  # `estimated_stepping_batches` gets here from configure_optimizers
        with self._swaps:
            self._listener.set_up_training_data(original)

    def _before_first_iter(self, original: Callable[[], None]) -> None:
        original()
        self._swaps.enter_context(self._standing_in(self._fit, "train"))

    def _reset_validation(self, original: Callable[[], None]) -> None:
        with self._standing_in(self._val, "val"):
            original()

    @contextmanager
    def _standing_in(self, loop: Any, phase: str) -> Iterator[None]:
        """Iterators that are made meanwhile draw from the stand-ins, and user code sees none."""
        combined = loop._combined_loader
        loaders = combined._flattened
        combined._flattened = self._listener.stand_ins(phase, loaders)
        try:
            yield
        finally:
            combined._flattened = loaders

    def _on_batch_start(self, original: Callable[..., None], batch: object, *args: Any) -> None:
        if self._trainer.training:
            self._listener.on_training_batch(batch)
        original(batch, *args)

    # What `self.log` logs

    def _update_training_result(
        self, original: Callable[..., None], key: str, value: Any, batch_size: int
    ) -> None:
        original(key, value, batch_size)
        result = self._epoch._results[key]
        if result.meta.on_step or not result.is_tensor:
            value = result._forward_cache  # it is synced if asked, and None after a mere `update`
        if isinstance(value, torch.Tensor):
            self._listener.on_log(result.meta.name, value, batch_size)

    def _update_validation_result(
        self, original: Callable[..., None], key: str, value: Any, batch_size: int
    ) -> None:
        original(key, value, batch_size)
        result = self._val._results[key]
        if result.is_tensor and not _is_reduced(result):
            self._listener.on_log(_name_of(result), value, batch_size)

    def _reset_results(self, original: Callable[[], None]) -> None:
        results = [it for it in (self._trainer._results or {}).values() if not it.has_reset]
        reduced = {
            _name_of(result): result._computed
            for result in results
            if _is_reduced(result) and isinstance(result._computed, torch.Tensor)
        }
        self._listener.on_results(reduced, set(map(_name_of, results)))
        original()

    # The stages of `_FitLoop.run` and `_TrainingEpochLoop.run`, in their order

    def set_up_data(self) -> None:
        self._fit.setup_data()

    def has_nothing_to_train(self) -> bool:
        return bool(self._fit.skip)

    def start_training(self) -> None:
        self._fit.reset()
        self._fit.on_run_start()

    def is_training_done(self) -> bool:
        """Lightning also tells the user why."""
        return bool(self._fit.done)

    def start_epoch(self) -> None:
        self._fit.on_advance_start()

    def start_pass(self) -> None:
        self._epoch.reset()
        with self._standing_in(self._fit, "train"):
            self._epoch.on_run_start(self._fit._data_fetcher)

    def is_pass_done(self) -> bool:
        return bool(self._epoch.done)

    def run_batch(self) -> bool:
        """Returns False if the loader or a hook has ended the pass."""
        try:
            self._epoch.advance(self._fit._data_fetcher)
        except StopIteration:
            self._epoch.on_iteration_done()
            return False
        return True

    def was_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    def finish_batch(self) -> None:
        """Validate if that is due, and step the plateau schedulers."""
        self._epoch.on_advance_end(self._fit._data_fetcher)
        self._epoch.on_iteration_done()

    def finish_epoch(self) -> None:
        self._fit.on_advance_end()
        self._fit.on_iteration_done()

    def finish_training(self) -> None:
        self._fit.on_run_end()

    def is_stopped_early(self) -> bool:
        return bool(self._trainer.should_stop and self._fit._can_stop_early)

    # Saving and restoring

    def counters(self) -> dict[str, Any]:
        trainer = self._trainer
        progress = {path: attrgetter(path)(trainer).state_dict() for path in _PROGRESS}
        return progress | {path: attrgetter(path)(trainer) for path in _COUNTERS}

    def restore_counters(self, saved: Mapping[str, Any]) -> None:
        for path in _PROGRESS:
            attrgetter(path)(self._trainer).load_state_dict(saved[path])
        for path in _COUNTERS:
            owner, _, name = path.rpartition(".")
            setattr(attrgetter(owner)(self._trainer), name, saved[path])

    def capture(self) -> dict[str, Any]:
        """The counters, and what Lightning's own checkpoints leave out, such as running means."""
        trainer = self._trainer
        return {
            "counters": self.counters(),
            "mappings": {path: _detached(attrgetter(path)(trainer)) for path in _MAPPINGS},
            "results": {
                key: _capture_result(result)
                for key, result in self._epoch._results.items()
                if result.meta.sync.group is None
            },
            "checkpoint_callbacks": {
                callback.state_key: _attributes_of(callback, _CHECKPOINT_FIELDS)
                for callback in trainer.checkpoint_callbacks
            },
            "has_val_loaders": self._val._combined_loader is not None,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        trainer, results = self._trainer, self._epoch._results
        self.restore_counters(saved["counters"])
        for path, values in saved["mappings"].items():
            attrgetter(path)(trainer).clear()
            attrgetter(path)(trainer).update(values)
        results.clear()
        for key, result in saved["results"].items():
            with suppress(AttributeError):  # its metric object is no attribute of the module
                results[key] = _restore_result(result, trainer)
        for callback in trainer.checkpoint_callbacks:
            vars(callback).update(saved["checkpoint_callbacks"].get(callback.state_key, {}))
        # This cache is keyed by `id`, and the run has restored it with the module's attributes.
        trainer.lightning_module._metric_attributes = None

    def as_when_training_data_was_loaded(
        self, counters: Mapping[str, Any]
    ) -> AbstractContextManager[None]:
        """For `train_dataloader`, whose result may depend on the epoch."""
        return self._in_epoch(counters[_TRAIN_RELOAD])

    def reload_validation_data(self, saved: Mapping[str, Any]) -> None:
        """Otherwise the next validation would call `val_dataloader`, which may draw numbers."""
        if saved["has_val_loaders"]:
            with isolate_rng(), self._in_epoch(saved["counters"][_VAL_RELOAD]):
                self._val.setup_data()

    @contextmanager
    def _in_epoch(self, epoch: float) -> Iterator[None]:
        current = self._fit.epoch_progress.current
        now, current.completed = current.completed, int(max(epoch, 0))
        try:
            yield
        finally:
            current.completed = now

    def batches_read_ahead(self) -> list[Any]:
        """Lightning reads one batch ahead in a loader with no length."""
        return list(self._fit._data_fetcher.batches)

    def capture_fetcher(self) -> dict[str, Any]:
        fetcher = self._fit._data_fetcher
        return {
            "fetcher": _attributes_of(fetcher, ("fetched", "done", "batches")),
            "iterator": _attributes_of(fetcher.combined_loader._iterator, ("_idx", "_consumed")),
        }

    def continue_pass(self, saved: Mapping[str, Any]) -> None:
        """In place of `start_pass`, with loaders that go on where they were."""
        fetcher = self._fit._data_fetcher
        read_ahead, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
        with self._standing_in(self._fit, "train"):
            iter(fetcher)
        vars(fetcher).update(saved["fetcher"], prefetch_batches=read_ahead)
        vars(fetcher.combined_loader._iterator).update(saved["iterator"])
        fetcher._start_profiler = self._epoch._on_before_fetch
        fetcher._stop_profiler = self._epoch._on_after_fetch


@contextmanager
def patch(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """The replacement gets the original method as its first argument."""
    original, own = getattr(owner, name), vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = partial(replacement, original)
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)


def _do_nothing(*_: object) -> None:
    pass


def _attributes_of(thing: object, names: Sequence[str]) -> dict[str, Any]:
    return _detached({name: vars(thing)[name] for name in names if name in vars(thing)})


def _detached(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in values.items()}


def _is_reduced(result: Any) -> bool:
    """Whether Lightning's value for the whole pass is something else than a weighted mean."""
    return bool(result.meta.on_epoch and not (result.is_tensor and result.meta.is_mean_reduction))


def _name_of(result: Any) -> str:
    meta = result.meta
    has_index = meta.add_dataloader_idx and meta.dataloader_idx is not None
    return f"{meta.name}/dataloader_idx_{meta.dataloader_idx}" if has_index else str(meta.name)


def _capture_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    names = [field.name for field in dataclasses.fields(meta) if field.name != "_sync"]
    fields = (*_RESULT_FIELDS, "value") if result.is_tensor else _RESULT_FIELDS
    return {
        "meta": _attributes_of(meta, names) | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": _attributes_of(meta.sync, ("_should", "rank_zero_only")),
        "is_tensor": result.is_tensor,
        "fields": _attributes_of(result, fields),
    }


def _restore_result(saved: Mapping[str, Any], trainer: Trainer) -> _ResultMetric:
    meta = _Metadata(**saved["meta"])
    meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = _ResultMetric(meta, saved["is_tensor"])
    vars(result).update(saved["fields"])
    if not saved["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
    return result
