"""A run's one plugin manager: ordering, wrappers, monitoring, and hooks that plugins offer."""

import json
import threading
from dataclasses import dataclass, field

import pluggy
import pytest
from click.testing import CliRunner

import traincore
from support.distributions import install
from support.pages import code_blocks
from support.recording import CONTROL_EVENTS, Sink, hook_log
from traincore import ConfigError, Run, hookimpl, hookspec
from traincore._cli import main
from traincore._plugins.hookspecs import FAMILY_OF_HOOK


def train(folder, *plugins, **options):
    with Run(folder, plugins=list(plugins), **options) as run:
        for _ in run.epochs(1):
            for _ in run.train("ab"):
                run.log({"loss": 1})
            list(run.evaluate("a"))
    return run


def noting(hook, calls, label, **marks):
    def plain(self):
        calls.append(label)

    def wrapper(self):
        calls.append(f"{label} before")
        try:
            return (yield)
        finally:
            calls.append(f"{label} after")

    function = wrapper if marks.get("wrapper") else plain
    return type("Noting", (), {hook: hookimpl(**marks)(function)})()


def test_a_run_builds_one_manager(tmp_path, monkeypatch):
    built, init = [], pluggy.PluginManager.__init__
    monkeypatch.setattr(pluggy.PluginManager, "__init__", lambda *a: built.append(init(*a)))
    with Run(tmp_path, extra_plugins=[Sink()]) as run:
        run.on("step_end")(lambda: None)
        list(run.train("ab"))
    assert len(built) == 1
    assert run.plugin_manager.get_plugin("csv") is run.plugins["csv"]


@pytest.mark.parametrize(
    "hook", [f"on_{event}" for event in CONTROL_EVENTS] + ["open_store", "check_snapshot"]
)
def test_ordering_and_wrappers_hold(hook, tmp_path):
    calls = []
    marks = {
        "last": {"trylast": True},
        "a": {},
        "inner": {"wrapper": True},
        "b": {},
        "first": {"tryfirst": True},
        "outer": {"wrapper": True, "tryfirst": True},
    }
    train(tmp_path, "checkpoint", *(noting(hook, calls, k, **v) for k, v in marks.items()))
    assert calls[:8] == [
        *("outer before", "inner before", "first", "a", "b", "last", "inner after", "outer after")
    ]


@pytest.mark.parametrize("marks", [{"wrapper": True}, {"tryfirst": True}])
@pytest.mark.parametrize("hook", ["save_checkpoint", "list_checkpoints"])
def test_a_plugin_that_joins_a_stores_hook_is_no_second_store(hook, marks, tmp_path):
    calls = []
    run = train(tmp_path, noting(hook, calls, "x", **marks), "checkpoint")
    assert calls
    assert (run.outcome.checkpoint.step, traincore.read_run(tmp_path).store) == (2, "checkpoint")


def test_a_wrapper_of_the_store_is_harmless_when_there_is_none(tmp_path):
    calls = []
    run = train(tmp_path, noting("save_checkpoint", calls, "x", wrapper=True))
    assert (calls, run.outcome, run.checkpoints()) == ([], "completed", [])


def test_a_wrapper_wraps_each_sink_on_its_thread_and_a_sinks_own_wraps_no_other(tmp_path):
    threads, own = set(), []

    class Timer:
        @hookimpl(wrapper=True)
        def write_records(self):
            threads.add(threading.current_thread())
            return (yield)

        @hookimpl
        def on_run_end(self):
            pass

    class Wrapping(Sink):
        @hookimpl(wrapper=True)
        def flush_sink(self):
            own.append(threading.current_thread())
            return (yield)

    first, second = Wrapping(), Sink()
    train(tmp_path, first, Timer(), second)
    assert threads == first.threads | second.threads
    assert (len(threads), set(own)) == (2, first.threads)


def test_a_failing_sink_does_not_keep_records_from_another(tmp_path):
    class Broken:
        @hookimpl(tryfirst=True)
        def write_records(self):
            raise OSError("full")

    train(tmp_path, Broken(), sink := Sink())
    assert sink.numbers == [1, 2, 3]


def test_two_equal_dataclass_plugins_are_both_called(tmp_path):
    @dataclass
    class Keeping:
        records: list = field(default_factory=list)

        @hookimpl
        def write_records(self, records):
            self.records += records

    train(tmp_path, first := Keeping(), second := Keeping())
    assert (len(first.records), len(second.records)) == (3, 3)


def test_monitoring_sees_every_family_until_it_is_undone(tmp_path):
    seen = []
    run = Run(tmp_path, plugins=["checkpoint", "csv"])
    run.plugin_manager.add_hookcall_monitoring(lambda name, *_: seen.append(name), lambda *_: None)
    with run:
        for _ in run.train("ab"):
            run.log({"loss": 1})
    assert {FAMILY_OF_HOOK[name] for name in seen} == {"control", "store", "sink"}
    assert [seen.count(f"on_{name}") for name in ("batch_start", "step_end", "run_end")] == [
        2,
        2,
        1,
    ]

    seen.clear()
    with Run(tmp_path / "other", plugins=[]) as run:
        for step in run.train(range(4)):
            if step == 1:
                undo = run.plugin_manager.add_hookcall_monitoring(
                    lambda name, *_: seen.append(name), lambda *_: None
                )
            elif step == 3:
                undo()
    assert seen.count("on_step_end") == 2


def test_plugins_can_be_registered_and_unregistered_during_a_run(tmp_path):
    calls = []
    late = noting("on_step_end", calls, "late")
    with Run(tmp_path, plugins=[noting("on_step_end", calls, "named")]) as run:
        for step in run.train(range(3)):
            if step == 1:
                run.plugin_manager.register(late)
            elif step == 2:
                run.plugin_manager.unregister(late)
        with pytest.raises(ConfigError, match="Pass it in plugins="):
            run.plugin_manager.register(Sink())
    assert calls == ["named", "named", "late", "named"]


def test_a_wrapper_sees_an_error_at_the_end_and_later_plugins_still_end(tmp_path):
    calls, outcomes = [], []

    class Fails:
        @hookimpl
        def on_run_end(self):
            raise KeyError

    class Last:
        @hookimpl
        def on_run_end(self, outcome):
            outcomes.append(outcome)

    with pytest.raises(KeyError):
        train(tmp_path, noting("on_run_end", calls, "x", wrapper=True), Fails(), Last())
    assert (calls, outcomes) == (["x before", "x after"], ["failed"])


def test_a_plugin_that_started_first_is_ended_though_it_was_named_last(tmp_path):
    calls = []

    class Fails:
        @hookimpl
        def on_run_start(self):
            raise KeyError

    class Early:
        on_run_start = hookimpl(tryfirst=True)(lambda self: None)
        on_run_end = hookimpl(lambda self: calls.append("early ended"))

    with pytest.raises(KeyError):
        train(tmp_path, Fails(), hook_log(calls), Early())
    assert calls == ["early ended"]


class Specs:
    @hookspec(firstresult=True)
    def choose_color(self, step):
        pass


class Asking:
    def __init__(self):
        self.answers = []

    @hookimpl
    def add_hookspecs(self, plugin_manager):
        plugin_manager.add_hookspecs(Specs)

    @hookimpl
    def on_step_end(self, run):
        self.answers.append(run.plugin_manager.hook.choose_color(step=run.step))


class Answering:
    @hookimpl
    def choose_color(self, step):
        return f"red {step}"


@pytest.mark.parametrize("order", [1, -1])
def test_a_plugin_offers_a_hook_in_any_order_of_naming(order, tmp_path):
    first, second = Asking(), Asking()
    train(tmp_path, *[first, second, Answering()][::order])
    assert first.answers == second.answers == ["red 1", "red 2"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_mistake_in_an_offered_hook_names_the_plugin_that_made_it(order):
    wrong = type("Wrong", (), {"choose_color": hookimpl(lambda self, epoch: None)})()
    with pytest.raises(ConfigError, match=r"Plugin 'Wrong' does not fit.*epoch"):
        Run("unused", plugins=[Asking(), wrong][::order])


def test_a_hook_that_no_plugin_offers_is_refused():
    with pytest.raises(ConfigError, match=r"choose_color, which is not a hook.*turn that one on"):
        Run("unused", plugins=[Answering()])


def test_configure_run_changes_the_arguments_and_the_plugins(tmp_path):
    class Redirect:
        @hookimpl
        def configure_run(self, arguments, plugin_manager):
            arguments.update(folder=tmp_path / "other", max_steps=1)
            plugin_manager.unregister(name="csv")

    run = train(tmp_path / "given", "csv", Redirect())
    assert (run.step, list(run.plugins)) == (1, ["Redirect"])
    assert [each.name for each in tmp_path.iterdir()] == ["other"]
    assert not (tmp_path / "other" / "metrics.csv").exists()


OFFERED = """
    from dataclasses import dataclass
    from traincore import hookimpl, hookspec, option

    class Specs:
        @hookspec
        def on_page(self): ...

    @dataclass(kw_only=True)
    class Pager:
        number: str = option(help="Whom to page.")

        @hookimpl
        def add_hookspecs(self, plugin_manager):
            plugin_manager.add_hookspecs(Specs)

    class Echo:
        @hookimpl
        def on_page(self): ...
"""


def test_required_options_and_offered_hooks_are_listed_and_not_called_broken(site):
    install(site, "core-plugin-pager", OFFERED, {"pager": "Pager", "echo": "Echo"})
    invoke = lambda *words: CliRunner().invoke(main, ["list-plugins", *words])  # noqa: E731
    assert "number: str (required)" in invoke("pager").output
    assert json.loads(invoke("pager", "--json").output)["options"][0]["required"] is True
    assert "on_page" in invoke("echo").output
    assert invoke("--check").exit_code == 0
    with pytest.raises(ConfigError, match="needs the option 'number'"):
        Run("unused", plugins=["pager"])


def test_extra_plugins_add_to_the_defaults_set_their_options_or_turn_one_off():
    extra = ["monitor", {"checkpoint": {"keep_last": 9}, "console": False}]
    plugins = Run("unused", extra_plugins=extra).plugins
    assert (list(plugins), plugins["checkpoint"].keep_last) == (["csv", "checkpoint", "monitor"], 9)
    with pytest.raises(ConfigError, match="Did you mean 'console'"):
        Run("unused", extra_plugins={"consol": False})


@pytest.mark.parametrize(
    ("options", "disabled", "is_told"),
    [
        ({"plugins": ["csv"]}, "", True),
        ({"plugins": ["csv"], "state": None}, "", False),
        ({"plugins": []}, "", False),
        ({"plugins": {"csv": {}, "checkpoint": False}}, "", False),
        ({"extra_plugins": {"checkpoint": False}}, "", False),
        ({"plugins": ["csv"]}, "checkpoint", False),
        ({}, "checkpoint", False),
    ],
)
def test_state_with_no_store_is_told_once_unless_asked_for(
    options, disabled, is_told, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("TRAINCORE_DISABLE", disabled)
    with Run(tmp_path, **{"state": {"totals": {}}, **options}) as run:
        if run.state:
            run.add_state("more", {})
    assert caplog.text.count("no plugin that stores checkpoints") == is_told


def test_the_manuals_plugin_offers_its_hook(tmp_path):
    [block] = code_blocks("writing-plugins.md", "Order, wrappers and hooks of your own")
    exec(block.code, page := {"traincore": traincore, "hookimpl": hookimpl})
    spikes = []
    listener = type("Listener", (), {"on_spike": hookimpl(lambda self, step: spikes.append(step))})
    with Run(tmp_path, plugins=[listener(), page["SpikeDetector"]()]) as run:
        for loss in run.train([1, 20, 2]):
            run.log({"loss": loss})
    assert spikes == [2]
