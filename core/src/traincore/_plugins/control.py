"""The control hooks, bound to one run, so that the loop can call them without holding the run."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pluggy import HookCaller, HookImpl

from traincore._compat.hook_calls import call_implementations, with_function
from traincore._plugins.hookspecs import ControlHooks, hooks_of
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import is_wrapper
from traincore._types.checkpoints import Checkpoint
from traincore._types.events import Outcome


class BoundHooks:
    """Each `on_` attribute calls that hook. Pass the arguments after `run`, by position."""

    on_epoch_start: Callable[[], object]
    on_step_start: Callable[[], object]
    on_batch_start: Callable[[Any], object]
    on_batch_end: Callable[[Any], object]
    on_step_end: Callable[[Mapping[str, float]], object]
    on_evaluation_start: Callable[[], object]
    on_evaluation_finishing: Callable[[], object]
    on_evaluation_end: Callable[[Mapping[str, float]], object]
    on_epoch_end: Callable[[Mapping[str, float]], object]
    on_checkpoint_start: Callable[[], object]
    on_checkpoint_saved: Callable[[Checkpoint], object]

    watches_batches: bool
    """Whether anything listens before a step's end. If not, the loop skips those calls."""
    watches_step_ends: bool

    def __init__(self, manager: PluginManager, run: object) -> None:
        self._manager = manager
        self._run = run
        self._has_started = False
        self._not_started: set[str] = set()
        manager.on_change = self._bind
        self._bind()

    def add(self, plugin: object) -> None:
        """Register a further control plugin, and start it if the others have started."""
        name = self._manager.register(plugin)
        caller = self._manager.hook.on_run_start
        own = [each for each in caller.get_hookimpls() if each.plugin_name == name]
        if self._has_started and own:
            call_implementations(caller, own, {"run": self._run})

    def start_run(self) -> None:
        """Call `on_run_start`. If it raises, note which plugins did not start."""
        self._has_started = True
        caller, called = self._manager.hook.on_run_start, dict[str, bool]()
        implementations = caller.get_hookimpls()
        try:
            _call_and_track(caller, implementations, called, run=self._run)
        except BaseException:
            self._not_started = self._unstarted(implementations, called)
            raise

    def end_run(self, outcome: Callable[[], Outcome]) -> Iterator[Callable[[], None]]:
        """Yield calls of `on_run_end` until each plugin that started has had one.

        An error ends a pluggy call, so the next call goes to the plugins that it did not reach.
        """
        caller, called = self._manager.hook.on_run_end, dict[str, bool]()
        waiting = [e for e in caller.get_hookimpls() if e.plugin_name not in self._not_started]
        while self._has_started:
            yield partial(
                _call_and_track, caller, waiting, called, run=self._run, outcome=outcome()
            )
            rest = [each for each in waiting if each.plugin_name not in called]
            if len(rest) in (0, len(waiting)):  # the second, if a call monitor raises
                return
            waiting = rest

    def release(self) -> None:
        """Stop holding the run, which pluggy's cycles would keep alive with all its state."""
        self._run, self._has_started = weakref.proxy(self._run), False
        self._bind()

    def _unstarted(self, implementations: list[HookImpl], called: dict[str, bool]) -> set[str]:
        """Those whose call raised or never came, and those with no such hook that follow them."""
        failed = {each.plugin_name for each in implementations if not called.get(each.plugin_name)}
        # If only wrappers were called, the innermost of them raised before its `yield`.
        if all(is_wrapper(e) for e in implementations if e.plugin_name in called):
            failed.update(list(called)[-1:])
        names = [name for name, _ in self._manager.list_name_plugin()]
        first = min((names.index(name) for name in failed if name in names), default=len(names))
        return failed | {name for name in names[first:] if name not in called}

    def _bind(self) -> None:
        heard = set()
        for hook in hooks_of(ControlHooks):
            caller = getattr(self._manager.hook, hook)
            setattr(self, hook, _bound(caller, self._run, is_monitored=self._manager.monitors > 0))
            if self._manager.monitors or caller.get_hookimpls():
                heard.add(hook)
        self.watches_batches = bool(heard & {"on_step_start", "on_batch_start", "on_batch_end"})
        self.watches_step_ends = "on_step_end" in heard


def _bound(caller: HookCaller, run: object, *, is_monitored: bool) -> Callable[..., object]:
    """Call in pluggy's order, but directly where nothing wraps or monitors the hook.

    Just after a real step the caches are cold, and pluggy's own layers cost 30 microseconds.
    """
    assert caller.spec is not None
    offered, implementations = caller.spec.argnames, caller.get_hookimpls()[::-1]
    if is_monitored or any(is_wrapper(each) or each.kwargnames for each in implementations):
        return partial(lambda *values: caller(**dict(zip(offered, values, strict=True))), run)
    if [each.argnames for each in implementations] == [offered]:
        return partial(implementations[0].function, run)
    calls = [(each.function, [*map(offered.index, each.argnames)]) for each in implementations]

    def call(*values: object) -> None:
        for function, places in calls:
            function(*map(values.__getitem__, places))

    return partial(call, run)


def _call_and_track(
    caller: HookCaller, implementations: list[HookImpl], called: dict[str, bool], **arguments: Any
) -> None:
    """Call a hook, and note in `called` each plugin that it reached and whether that returned."""

    def track(implementation: HookImpl, *values: object, **named: object) -> object:
        called[implementation.plugin_name] = False
        result = implementation.function(*values, **named)
        called[implementation.plugin_name] = True
        return result

    tracked = [with_function(each, partial(track, each)) for each in implementations]
    call_implementations(caller, tracked, arguments)
