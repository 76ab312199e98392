"""`Run`: all that a training loop sees of traincore."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, Literal, Self, TypeVar, overload

import pluggy

from traincore._data.accumulation import length_of
from traincore._data.progress_bars import inside_any_bar
from traincore._folder.command import without_secrets
from traincore._loop.feeds import StepCount
from traincore._loop.loop import Loop
from traincore._plugins.control import BoundHooks
from traincore._plugins.functions import function_plugin
from traincore._plugins.loader import PluginChoice, check_one_store, load_plugins, validate
from traincore._plugins.mode_hint import hint_at_missing_modes
from traincore._ranks.transport import ranks_of_process
from traincore._run.attempt import Attempt
from traincore._run.settings import Settings, check_count, check_seconds
from traincore._state import generators
from traincore._state.registry import StateRegistry
from traincore._types.checkpoints import Checkpoint
from traincore._types.errors import ConfigError
from traincore._types.events import Outcome
from traincore._types.names import is_evaluation
from traincore._utils.messages import keep_environment_secrets, warn
from traincore._values.numbers import check_name
from traincore._values.reductions import Reduce

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., object])


class Run:
    """A training run in a folder. Enter it with `with`: it resumes there when it can.

    Args:
        folder: Where the logs and checkpoints go.
        state: What to save and restore in place, by name: objects with `state_dict` and
            `load_state_dict`, tensors, random generators, and plain dicts.
        hparams: A mapping, dataclass or `argparse.Namespace` that describes the run.
        plugins: A list of names and instances, or a mapping of name to options. It replaces the
            default: those of `console`, `csv` and `checkpoint` that are installed.
        extra_plugins: The same, but added to those. `False` in place of options turns one off.
        config: A TOML file with a `[plugins.NAME]` table of options for any plugin.
        resume: `"auto"`, `"never"`, `"must"`, `"restart"`, or the path of a checkpoint to start
            from while the folder has none of its own.
        on_change: What a resume does if the script has changed a setting that the checkpoint
            holds, such as a learning rate: `"warn"`, `"error"` or `"apply"`.
        max_steps: Ends the loops after this step.
        grace: Seconds to wait for a boundary after a signal.
        close_timeout: Seconds that the sinks get, together, to finish.
        rank_timeout: Seconds that a rank waits for the others before it gives up.
        strict: Raise sinks' errors, for tests.
        local: Be a run of this process alone, though a process group is initialised.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        state: Mapping[str, object] | None = None,
        hparams: object = None,
        plugins: PluginChoice = None,
        extra_plugins: PluginChoice = None,
        config: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] = "auto",
        on_change: Literal["warn", "error", "apply"] = "warn",
        max_steps: int | None = None,
        grace: float = 20,
        close_timeout: float = 30,
        rank_timeout: float = 1800,
        strict: bool = False,
        local: bool = False,
    ) -> None:
        self._rank, self._world_size = (0, 1) if local else ranks_of_process()
        keep_environment_secrets()
        without_secrets(sys.argv)  # learns them, for the hparams that repeat them
        arguments = {
            "folder": folder,
            "resume": resume,
            "on_change": on_change,
            "max_steps": max_steps,
            "grace": grace,
            "close_timeout": close_timeout,
            "rank_timeout": rank_timeout,
            "strict": strict,
        }
        with generators.undisturbed():  # importing a vendor's SDK may draw from them
            self._plugins = manager = load_plugins(plugins, config, extra_plugins)
            manager.hook.configure_run(arguments=arguments, plugin_manager=manager)
            check_one_store(manager)
            # After the plugins, because the hparams may repeat their secrets.
            self._settings = Settings.checked(arguments, hparams)
            for plugin in manager.named:
                if self._rank == 0 or not plugin.is_sink:
                    validate(plugin)
        if self._rank == 0:
            hint_at_missing_modes(manager.named)
        self.outputs: dict[str, Any] = {}
        """Named values of the current batch, for plugins to read. Emptied after each batch."""
        registry = StateRegistry({} if state is None else state, manager.named)
        self._state = dict(registry.state)  # the registry lets go of it when the run ends
        turns_all_off = plugins is not None and not plugins
        self._expects_store = not (turns_all_off or manager.is_blocked("checkpoint"))
        self._hooks = BoundHooks(manager, self)
        self._attempt = Attempt(self._settings, manager, self._hooks, registry)
        self._position = self._attempt.position
        self._requests = self._attempt.requests
        self._open_loop: Loop | None = None

    def __enter__(self) -> Self:
        if self._open_loop is not None or self.outcome is not None:
            raise ConfigError(
                "A Run can be entered once. Make a new one to go on with this folder."
            )
        self._attempt.open(self._world_size, self.outputs)
        self._open_loop = self._attempt.loop
        try:
            self._warn_if_state_is_not_saved()
            self._hooks.start_run()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        is_stop = error is self._attempt.user_loop.stopped
        try:
            self._attempt.close(None if is_stop else error)
        finally:
            self._open_loop = None
            self._attempt.release()
        return is_stop

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r} at step {self.step}, epoch {self.epoch}>"

    # The loop

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but skips the epochs finished before a resume."""
        return self._new_loop().epochs(check_count("The number of epochs", count, 0))

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, with one step for each index, but skips those done before a resume.

        It is a training pass with no loader. A finished run that is given a larger count trains on.
        """
        count = check_count("The number of steps", count, 0)
        return self._new_loop().train(StepCount(count), 1, count or None)

    @overload
    def train(
        self,
        loader: Iterable[T],
        *,
        accumulate: int = 1,
        length: int | None = None,
        enumerate: Literal[False] = False,
    ) -> Iterator[T]: ...

    @overload
    def train(
        self,
        loader: Iterable[T],
        *,
        accumulate: int = 1,
        length: int | None = None,
        enumerate: Literal[True],
    ) -> Iterator[tuple[int, T]]: ...

    def train(
        self,
        loader: Iterable[T],
        *,
        accumulate: int = 1,
        length: int | None = None,
        enumerate: bool = False,
    ) -> Iterator[T] | Iterator[tuple[int, T]]:
        """Yield the batches of one training pass, but skip those done before a resume.

        Each `accumulate` batches make a step. `length` stands in for a missing or untrue
        `len(loader)`; it does not cut the pass short. With `enumerate`, yield `(index, batch)`,
        whose index survives a resume.
        """
        accumulate, length = check_count("accumulate", accumulate, 1), _length(loader, length)
        loop = self._new_loop()
        batches: Iterator[T]
        batches = inside_any_bar(loader, lambda bare: loop.train(bare, accumulate, length))
        return ((self.batch, batch) for batch in batches) if enumerate else batches

    def evaluate(
        self,
        loader: Iterable[T],
        name: str = "val",
        *,
        length: int | None = None,
        local: bool = False,
    ) -> Iterator[T]:
        """Yield the batches of an evaluation pass, whose weighted means make one record.

        Every rank enters it, even with no batches, unless it is `local` to this one.
        """
        _check_evaluation_name(name)
        loop, length = self._loop(), _length(loader, length)
        return inside_any_bar(loader, lambda bare: loop.evaluate(bare, name, length, local))

    # A loop that the script owns

    def train_step(self, batch: object = None) -> AbstractContextManager[None]:
        """One step, as in `while run.step < n: with run.train_step(): ...`. Its end is a boundary.

        `batch` goes to the hooks and to the check of a resume. Entering a step after a stop ends
        the `with Run(...)` block.
        """
        self._loop()
        return self._attempt.user_loop.step(batch)

    def train_pass(self, length: int | None = None) -> AbstractContextManager[None]:
        """Mark where a loop of `train_step`s begins and ends. `length` is its steps, for display.

        On a resume the state and the generators are the checkpoint's as soon as this is entered.
        """
        self._loop()
        length = None if length is None else check_count("length", length, 0) or None
        return self._attempt.user_loop.training_pass(length)

    @contextmanager
    def train_epoch(self, epochs: int | None = None) -> Iterator[int]:
        """One epoch, as in `while run.finished_epochs < n: with run.train_epoch(n) as epoch: ...`.

        Without the number of `epochs` in all, each may be the last, so each is saved.
        """
        epochs = None if epochs is None else check_count("The number of epochs", epochs, 0)
        with self._new_loop().epoch(epochs) as epoch:
            if epoch is None:
                raise self._attempt.user_loop.stopped
            yield epoch

    @contextmanager
    def evaluation(self, name: str = "val", *, local: bool = False) -> Iterator[None]:
        """An evaluation pass with no loader. The means of what is logged inside make one record."""
        _check_evaluation_name(name)
        with self._loop().evaluation(name, None, local, on_break=lambda: None):
            yield

    def evaluation_batch(self, batch: object = None) -> AbstractContextManager[None]:
        """Mark one batch inside `run.evaluation`, for progress bars and the batch hooks."""
        if not is_evaluation(self.phase):
            raise ConfigError("run.evaluation_batch must stand inside `with run.evaluation():`.")
        return self._loop().evaluation_batch(batch)

    @overload
    def add_loader(
        self,
        name: str,
        loader: Iterable[T],
        *,
        cycle: Literal[True],
        replace: bool = False,
        can_skip: bool = True,
    ) -> Iterator[T]: ...

    @overload
    def add_loader(
        self,
        name: str,
        loader: Iterable[T],
        *,
        cycle: bool = False,
        replace: bool = False,
        can_skip: bool = True,
    ) -> Iterable[T]: ...

    def add_loader(
        self,
        name: str,
        loader: Iterable[T],
        *,
        cycle: bool = False,
        replace: bool = False,
        can_skip: bool = True,
    ) -> Iterable[T]:
        """Return a stand-in for a loader that is drawn from by hand, whose position is saved.

        Iterate it as you would the loader. With `cycle`, it is an iterator that never ends.
        With `replace`, it takes the place of an earlier loader of that name, if there is one.
        A loop that counts its batches passes `can_skip=False`, so that a rewind refuses to skip.
        """
        check_name(name, "A loader's name")
        _length(loader, None)
        added = self._loop().added_loaders.add(name, loader, replace=replace, can_skip=can_skip)
        return added._cycle() if cycle else added

    # Logging and hooks

    def log(self, values: Mapping[str, object], weight: Any = 1, reduce: Reduce = "mean") -> None:
        """Log numbers, one-element tensors, torchmetrics metrics and media, as they are now.

        `reduce` makes one value of a name's numbers over a step, a pass and the ranks: `"mean"`,
        `"sum"`, `"last"`, `"min"` or `"max"`. Only the mean uses `weight`.
        """
        loop = self._open_loop
        if loop is None or loop.nesting.has_left_loops:  # otherwise skip the call, for speed
            loop = self._loop()
        loop.recorder.log(values, weight, reduce)

    def on(self, event: str, *, every: int = 1) -> Callable[[Function], Function]:
        """Make a function a control hook, as in `@run.on("step_end", every=100)`.

        It takes, by name, any of the hook's arguments. `every` counts epochs for the epoch's
        hooks, and steps for the others.
        """
        every = check_count("every", every, 1)

        def register(function: Function) -> Function:
            self._hooks.add(function_plugin(event, function, every))
            return function

        return register

    def call_later(
        self,
        function: Callable[[], object],
        *,
        at_step: int | None = None,
        after_seconds: float | None = None,
    ) -> None:
        """Call a function once, at the end of the first step that reaches either limit.

        It comes after that step's hooks. Unlike a hook, it costs the steps before it nothing.
        It is not saved, so ask again in each attempt.
        """
        if not callable(function) or (at_step is None and after_seconds is None):
            raise ConfigError("call_later takes a function, and at_step, after_seconds or both.")
        step = math.inf if at_step is None else check_count("at_step", at_step, 0)
        seconds = (
            math.inf if after_seconds is None else check_seconds("after_seconds", after_seconds)
        )
        self._loop().timers.add(function, step, time.monotonic() + seconds)

    # Requests

    def request_checkpoint(self, *, on_all_ranks: bool = False) -> None:
        """Save at the next boundary.

        With several ranks a request takes one step more to reach the others, unless
        `on_all_ranks` promises that they all make it in this step.
        """
        self._requests.on_all_ranks |= on_all_ranks
        self._requests.checkpoint = self._requests.due = True

    def cancel_checkpoint(self) -> None:
        """Save nothing at the next boundary, whoever asks."""
        self._requests.no_save = self._requests.due = True

    def request_stop(self, reason: str = "a stop was requested", save: bool = True) -> None:
        """End the loops at the next boundary. The rest of the script still runs."""
        if not save:
            self.cancel_checkpoint()
        if self._requests.stop is None:
            self._requests.stop = str(reason)
        self._requests.mark_due()

    def alert(self, text: str) -> None:
        """Tell every sink at once. Unlike the rest of `Run`, this is safe from any thread."""
        if self._open_loop is None:
            raise _not_open()
        self._attempt.alert(str(text))

    # State and checkpoints

    def add_state(self, name: str, thing: T) -> T:
        """Add an entry to the state after the run was entered, and restore it on a resume."""
        saver = self._loop().boundaries.saver
        self._attempt.add_state(name, thing)
        self._state[name] = thing
        if saver is not None:
            saver.structure.note(name, thing)
        self._warn_if_state_is_not_saved()
        return thing

    def checkpoints(self) -> list[Checkpoint]:
        """Wait for any pending commit, and return this run's checkpoints, oldest first."""
        if self._plugins.store is None:
            return []
        if self._open_loop is not None:
            self._open_loop.boundaries.wait_for_commit()
        return list(self._plugins.store_hooks.list_checkpoints(folder=self.folder) or ())

    # Where the run stands

    @property
    def step(self) -> int:
        """N inside the Nth optimizer update, and until the next starts."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._position.epoch

    @property
    def finished_epochs(self) -> int:
        """How many epochs are finished. On a resume it is restored as the run is entered."""
        return (self._attempt.loop if self.outcome else self._loop()).counter.finished_epochs

    @property
    def batch(self) -> int:
        """The batch's index in its pass. Unlike `enumerate`, it survives a resume."""
        return self._position.current.batch

    @property
    def should_step(self) -> bool:
        """Whether this batch is the last of its group."""
        return self._position.current.should_step

    @property
    def group_size(self) -> int:
        """How many batches this step accumulates: the divisor for the loss."""
        return self._position.current.group_size

    @property
    def phase(self) -> str:
        """`train`, an evaluation's name, `epoch` between passes, or `run` outside all."""
        if self._open_loop is not None:
            self._loop()
        return self._position.phase

    @property
    def stopping(self) -> bool:
        """Whether a request, a signal or `max_steps` is ending the loops."""
        return self.outcome is None and self._loop().boundaries.stopping

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each metric by full name. Reading one may wait for the device."""
        return (self._attempt.loop if self.outcome else self._loop()).recorder.metrics

    @property
    def resumed(self) -> bool:
        """Whether this attempt went on from a checkpoint."""
        return self._attempt.resumed is not None

    @property
    def repeating(self) -> bool:
        """Whether code is running a second time, on the way to the checkpoint's position."""
        return self._open_loop is not None and self._open_loop.counter.fast_forward is not None

    @property
    def outcome(self) -> Outcome | None:
        """How the run ended, once it has."""
        return self._attempt.outcome

    @property
    def rank(self) -> int:
        """This process's rank, or 0 if it runs alone."""
        return self._rank

    @property
    def world_size(self) -> int:
        """How many ranks the run has."""
        return self._world_size

    # What the run was given

    @property
    def id(self) -> str:
        """The same in every attempt."""
        if self.outcome is None:
            self._loop()
        return self._attempt.run_id

    @property
    def folder(self) -> Path:
        """The run's folder, as an absolute path."""
        return self._settings.folder

    @property
    def hparams(self) -> Mapping[str, Any]:
        """As they are stored: plain, nested values, with secrets hidden."""
        return MappingProxyType(self._settings.hparams)

    @property
    def max_steps(self) -> int | None:
        """The step after which the loops end, if any."""
        return self._settings.max_steps

    @property
    def state(self) -> Mapping[str, Any]:
        """The objects that are saved and restored, by name."""
        return MappingProxyType(self._state)

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The plugins that are on, by name."""
        return {plugin.name: plugin.instance for plugin in self._plugins.named}

    @property
    def plugin_manager(self) -> pluggy.PluginManager:
        """The one manager through which every hook of this run is called."""
        return self._plugins

    def is_on_all_ranks(self, plugin: object) -> bool:
        """Whether every rank has this plugin. Ask before a hook calls a collective."""
        self._loop()
        named = self._plugins.named
        return any(p.instance is plugin and p.name in self._attempt.common_plugins for p in named)

    def _note_options(self, recipe: str, **options: object) -> None:
        """Have a resume name a recipe's plain options where they differ from the saved ones."""
        self._loop()
        self._attempt.on_change.note_options(recipe, options)

    def _warn_if_state_is_not_saved(self) -> None:
        if self._expects_store and self.state and self._plugins.store is None:
            self._expects_store = False
            warn(
                "this run has state, but no plugin that stores checkpoints, so it cannot resume. "
                "plugins= replaces the default plugins, and extra_plugins= adds to them. "
                'If you want no checkpoints, say so with {"checkpoint": False} in either.'
            )

    def _new_loop(self) -> Loop:
        loop = self._loop()
        self._attempt.user_loop.end_unmarked_pass()
        return loop

    def _loop(self) -> Loop:
        loop = self._open_loop
        if loop is None:
            raise _not_open()
        if loop.nesting.has_left_loops:
            loop.nesting.end_left_loops()
        return loop


def _not_open() -> ConfigError:
    return ConfigError("This run is not open. Use it inside `with traincore.Run(...) as run:`.")


def _check_evaluation_name(name: str) -> None:
    check_name(name, "An evaluation's name")
    if not is_evaluation(name) or "/" in name:
        raise ConfigError(
            f"An evaluation cannot be named {name!r}. Choose a name with no slash, other than "
            "train, epoch and run, such as 'test' or 'train_set'."
        )


def _length(loader: object, length: int | None) -> int | None:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise ConfigError(f"A loader must be iterable, but this is a {type(loader).__name__}.")
    return length_of(loader) if length is None else check_count("length", length, 0) or None
