"""What every plugin owes its users, as tests. Each failure says what to change."""

from __future__ import annotations

import dataclasses
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, NoReturn, get_args

from traincore._plugins.config import environment_settings
from traincore._plugins.discovery import Catalog
from traincore._plugins.loader import validate
from traincore._plugins.manager import PluginManager
from traincore._plugins.options import Setting, accept_settings, options_of
from traincore._plugins.plugin import Plugin
from traincore._types.errors import ConfigError
from traincore._utils.messages import describe
from traincore.testing._environment import environment
from traincore.testing._recording import curve
from traincore.testing._training import LAST_STEP_IF_CUT, Ending, Trained, train
from traincore.testing._watching import OpenThings, capturing_output, watching_io

_SECRET = "contract-Secret-0451"


class PluginContract:
    """Subclass it under a name that your test runner collects, and set `plugin`.

    ```python
    class TestContract(PluginContract):
        plugin = "my-sink"
    ```
    """

    plugin: ClassVar[str | type]
    """The plugin's installed name, or its class."""
    options: Mapping[str, object] = {}
    """Options that make it work, its secrets included. A fixture may set them on `self`."""
    bad_options: Sequence[Mapping[str, object]] = ()
    """Mistakes, each laid over `options`, that it must refuse with an error that names one."""
    unrepeatable: Sequence[str] = ()
    """Glob patterns of the full names that it logs from clocks or gauges, which no resume keeps."""

    def read_back(self, folder: Path) -> Sequence[tuple[int, float]] | None:
        """For a sink: each step and value of `train/loss` that it shows for the run in `folder`.

        Override it to have the tests check what arrived, and not only that nothing was raised.
        """
        return None

    def test_options_are_declared(self) -> None:
        """The plugin is a keyword-only dataclass with typed, explained and valid options."""
        factory = self._factory()
        options = options_of(factory)
        if not dataclasses.is_dataclass(factory) or not all(
            field.kw_only for field in dataclasses.fields(factory) if field.init
        ):
            self._fail("is no keyword-only dataclass. Put @dataclass(kw_only=True) above it.")
        for name, option in options.items():
            if option.type in (Any, object):
                self._fail(
                    f"cannot check its option {name!r}. Annotate it with a type that exists at run "
                    "time, such as int or Sequence[str]."
                )
            if option.is_required:
                continue
            if not option.help:
                self._fail(
                    f"does not explain its option {name!r}. Declare it with traincore.option(..., "
                    "help=...), or set it in __post_init__ if it is no option."
                )
            with self._reporting_errors(
                "with its own default", "Correct the default or the annotation."
            ):
                option.accept(self._name(), Setting(option.default, "the default"))
        with self._reporting_errors("with the test's options", "Set `options` in the test class."):
            validate(self._make())

    def test_bad_options_are_refused(self) -> None:
        """The plugin refuses each of `bad_options`, naming the option."""
        for mistake in ({"no_such_option": 1}, *self.bad_options):
            try:
                validate(self._make(mistake))
            except Exception as error:  # the core makes a ConfigError of any other
                if not any(name in str(error) for name in mistake):
                    self._fail(
                        f"refuses {dict(mistake)} with {str(error)!r}. Raise traincore.ConfigError "
                        "with the option's name and the fix."
                    )
            else:
                self._fail(f"accepts {dict(mistake)}. Raise traincore.ConfigError in validate().")

    def test_the_constructor_does_no_io(self) -> None:
        """The plugin uses no file, socket, process or thread when it is made."""
        factory, values = self._factory(), self._values()
        with watching_io() as seen:
            factory(**values)
        if seen:
            self._fail(
                f"does I/O in its constructor ({seen[0]}), which also runs when plugins are "
                "listed. Move that to open_sink, open_store or on_run_start."
            )

    def test_every_outcome(self) -> None:
        """The plugin comes through a completed, a stopped, an interrupted and a failed run."""
        advice = "close_sink and on_run_end get all four outcomes, with or without a reason."
        for ending in get_args(Ending):
            with self._folder() as folder:
                with self._reporting_errors(f"in a run that is {ending}", advice):
                    trained = self._train(folder, ending=ending)
                self._check_reached(trained)
                self._check_shown(trained, "Send what is held back in flush_sink and close_sink.")

    def test_an_empty_run(self) -> None:
        """The plugin comes through a run with no steps."""
        advice = "Do not count on a step, a record or a checkpoint before the end."
        with self._folder() as folder, self._reporting_errors("in a run with no steps", advice):
            self._train(folder, epochs=0)

    def test_odd_values(self) -> None:
        """The plugin takes NaN, infinities, odd names and hparams, and unknown media."""
        from traincore.testing._odd_values import HPARAMS, log_odd_values

        advice = (
            "Expect NaN, infinities and any text as a name. Read record.scalars for the numbers, "
            "and skip the media that you do not know."
        )
        with self._folder() as folder, self._reporting_errors("on odd values", advice):
            self._train(folder, epochs=1, hparams=HPARAMS, each_step=log_odd_values)

    def test_resume(self) -> None:
        """The plugin shows each step once after a resume, and changes no weight or record."""
        advice = "A new instance must be able to go on from what an earlier one left."
        with self._folder() as folder:
            with self._reporting_errors("in a run that fails and is resumed", advice):
                self._check_reached(self._train(folder, ending="failed"))
                for note in folder.glob("sinks/*.json"):
                    note.unlink()  # as after a kill, the core does not know all that a sink took
                resumed = self._train(folder)
            if not resumed.run.resumed:
                self._fail("does not resume. Return the saved checkpoints from list_checkpoints.")
            self._check_shown(
                resumed,
                "In open_sink, drop what you hold past info.cut, and return the number of the "
                "last record that you still have.",
            )
        if not self._make().is_sink:
            self._check_same_as_unbroken(resumed)

    def test_state_round_trip(self) -> None:
        """The plugin has a plain `state_dict`, if any, that a new instance loads."""
        from traincore._state.trees import copy_tree
        from traincore.testing._state import differences, unstorable

        fresh = self._make()
        methods = [m for m in ("state_dict", "load_state_dict") if hasattr(fresh.instance, m)]
        if not methods:
            return
        if fresh.is_sink:
            self._fail(f"is a sink with {methods[0]}. Keep a sink's state in info.folder.")
        if len(methods) == 1:
            self._fail(f"has only {methods[0]}. Give it both state_dict and load_state_dict.")
        advice = "state_dict and load_state_dict must work before on_run_start and after the end."
        with self._folder() as folder, self._reporting_errors("to carry its state over", advice):
            state = self._train(folder).run.plugins[fresh.name].state_dict()
            if places := unstorable(state):
                self._fail(
                    f"has state that stores cannot save: {places[0]}. Keep to plain containers, "
                    "numbers, text, bytes, arrays and tensors."
                )
            fresh.instance.load_state_dict(copy_tree(state))
            if places := differences(state, fresh.instance.state_dict()):
                self._fail(f"loses {places[0]}. Restore it in load_state_dict.")

    def test_secrets_are_kept(self) -> None:
        """The plugin keeps secrets out of its repr, its state, its output and the run's folder."""
        factory, values = self._factory(), self._values()
        secrets = {"an environment variable's secret": _SECRET}
        for field in dataclasses.fields(factory) if dataclasses.is_dataclass(factory) else ():
            if field.init and options_of(factory)[field.name].secret:
                if field.repr:
                    self._fail(f"shows {field.name!r} in its repr. Declare it with secret=True.")
                if isinstance(value := values.get(field.name), str) and len(value) > 3:
                    secrets[f"its option {field.name!r}"] = value
        with self._folder() as folder, environment(CONTRACT_API_KEY=_SECRET):
            with (
                capturing_output() as output,
                self._reporting_errors("with a secret among the hparams"),
            ):
                trained = self._train(folder, epochs=1, hparams={"api_key": _SECRET})
            instance = trained.run.plugins[self._name()]
            places = {
                "its repr": repr(instance).encode(),
                "its state_dict": repr(getattr(instance, "state_dict", dict)()).encode(),
                "its output": output.getvalue().encode(errors="replace"),
            } | {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for what, secret in secrets.items():
            for place in (place for place, data in places.items() if secret.encode() in data):
                self._fail(
                    f"puts {what} in {place}. Leave it out, or pass the text through "
                    "traincore.redact."
                )

    def test_nothing_is_left_open(self) -> None:
        """The plugin leaves no thread, file or connection behind."""
        # The first time, a library may start something that it then keeps for the whole process.
        if self._left_open() and (things := self._left_open()):
            self._fail(
                f"leaves {' and '.join(things)} open. Join threads and close files in close_sink, "
                "wait_for_checkpoints or on_run_end, whatever the outcome."
            )

    def test_random_generators_are_untouched(self) -> None:
        """The plugin neither draws from nor seeds a global generator."""
        import numpy as np
        import torch

        from traincore._state import generators

        with self._folder() as folder, generators.undisturbed():
            random.random(), np.random.rand(), torch.rand(())  # so that seeding shows as well
            before = generators.capture(generators.host_generators())
            with self._reporting_errors("in an ordinary run"):
                self._train(folder)
            after = generators.capture(generators.host_generators())
        for name in (name for name in before if before[name] != after[name]):
            self._fail(
                f"draws from or seeds {name}'s global generator, which changes the user's results. "
                "Use a random.Random() or torch.Generator() of its own, also in its libraries."
            )

    def _check_reached(self, trained: Trained) -> None:
        if trained.outcome.step < LAST_STEP_IF_CUT:
            self._fail(
                f"stops the run at step {trained.outcome.step}, before the test is done. Set "
                "`options` in the test class with which it lets a short, healthy run finish."
            )

    def _check_shown(self, trained: Trained, advice: str) -> None:
        if (shown := self.read_back(trained.run.folder)) is None:
            return
        logged = curve(trained.records, "train/loss")
        steps, expected = [step for step, _ in shown], [step for step, _ in logged]
        if steps != expected:
            self._fail(f"shows train/loss at steps {steps}, and not at {expected}. {advice}")
        for (step, value), (_, true_value) in zip(shown, logged, strict=True):
            if not abs(value - true_value) <= 1e-3 * true_value:  # a back end may round
                self._fail(f"shows {value} for step {step}. Show what was logged: {true_value}.")

    def _check_same_as_unbroken(self, resumed: Trained) -> None:
        with self._folder() as folder, self._reporting_errors("in an ordinary run"):
            unbroken = self._train(folder)
        records = [*unbroken.records, *resumed.records]
        changed = [
            name
            for name in dict.fromkeys(f"{r.phase}/{name}" for r in records for name in r.scalars)
            if not any(fnmatchcase(name, pattern) for pattern in self.unrepeatable)
            and repr(curve(unbroken.records, name)) != repr(curve(resumed.records, name))
        ]
        if unbroken.weights != resumed.weights:
            changed.insert(0, "the weights")
        if changed:
            self._fail(
                f"lets a resume change {', '.join(changed)}. Return all that it remembers from "
                "state_dict, and do not reset that in on_run_start. A store must load exactly what "
                "it was given. List what it reads from clocks in `unrepeatable`."
            )

    def _left_open(self) -> list[str]:
        with self._folder() as folder, self._reporting_errors("in a run that fails and is resumed"):
            watch = OpenThings()
            # Kept alive, so that the garbage collector closes nothing on the plugin's behalf.
            runs = [self._train(folder, ending="failed"), self._train(folder)]
            things = watch.left_open()
            del runs
            return things

    def _train(self, folder: Path, **arguments: Any) -> Trained:
        given = self.options if isinstance(self.plugin, str) else self._make().instance
        return train(folder, {self._name(): given}, **arguments)

    def _name(self) -> str:
        if not isinstance(plugin := getattr(self, "plugin", None), str | type):
            raise ConfigError(f"Set {type(self).__name__}.plugin to a plugin's name or class.")
        return plugin if isinstance(plugin, str) else plugin.__name__

    def _factory(self) -> Any:
        name = self._name()
        return Catalog().find(name).load() if isinstance(self.plugin, str) else self.plugin

    def _values(self, more: Mapping[str, object] = {}) -> dict[str, object]:
        name = self._name()
        settings = {key: Setting(value, "the test") for key, value in self.options.items()}
        settings |= environment_settings(name)
        settings |= {key: Setting(value, "the test") for key, value in more.items()}
        return accept_settings(name, options_of(self._factory()), settings)

    def _make(self, more: Mapping[str, object] = {}) -> Plugin:
        return PluginManager().add(self._name(), self._factory()(**self._values(more)))

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="run-", ignore_cleanup_errors=True) as parent:
            yield Path(parent, Path(parent).name)  # a new name each time, for a shared server

    @contextmanager
    def _reporting_errors(
        self, situation: str, advice: str = "Fix the error above."
    ) -> Iterator[None]:
        try:
            yield
        except _ContractError:
            raise
        except Exception as error:
            problem = describe(error).rstrip(".")
            raise _ContractError(
                f"Plugin {self._name()!r} fails {situation}: {problem}. {advice}"
            ) from error

    def _fail(self, problem: str) -> NoReturn:
        __tracebackhide__ = True
        raise _ContractError(f"Plugin {self._name()!r} {problem}") from None


class _ContractError(AssertionError):
    """The plugin has failed one of the contract's checks."""
