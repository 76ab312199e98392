import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import traincore
from support.distributions import install
from support.recording import Sink
from support.training import files_in
from traincore import ConfigError, Run, hookimpl
from traincore._plugins.options import Setting, options_of

DEMO = """
    from collections.abc import Sequence
    from dataclasses import dataclass
    from pathlib import Path
    from typing import Literal
    from traincore import hookimpl, option

    @dataclass(kw_only=True)
    class Demo:
        a: int = option(0, help="The first.", at_least=0)
        b: int = 0
        c: int = 0
        d: int | None = 0
        rate: float = 0.5
        flag: bool = False
        mode: Literal["min", "max"] = "min"
        keys: Sequence[str] = ()
        panes: dict[str, list[str]] | None = None
        where: Path | None = None
        label: str = ""
        hook_url: str | None = option(None, help="Where to post.", secret=True)

        @hookimpl
        def write_records(self, records):
            if self.hook_url:
                raise ConnectionError(f"cannot reach {self.hook_url}")
"""


@pytest.fixture
def demo(site):
    install(site, "core-plugin-demo", DEMO, {"my-demo": "Demo"})


def toml(tmp_path, data):
    (path := tmp_path / "traincore.toml").write_bytes(
        data.encode() if isinstance(data, str) else data
    )
    return path


def test_defaults_then_file_then_python_then_environment(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINCORE_CONFIG", str(toml(tmp_path, "[plugins.my-demo]\nb=1\nc=1\nd=1")))
    monkeypatch.setenv("TRAINCORE_MY_DEMO__D", "3")
    plugin = Run(tmp_path, plugins={"my-demo": {"c": 2, "d": 2}}).plugins["my-demo"]
    assert (plugin.a, plugin.b, plugin.c, plugin.d) == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("a", " 1e3", 1000),
        ("a", "9007199254740993", 2**53 + 1),
        ("d", "None", None),
        ("rate", "1", 1.0),
        ("flag", "Yes", True),
        ("flag", "0", False),
        ("mode", "max", "max"),
        ("keys", "a/*, b", ("a/*", "b")),
        ("keys", '["a,b"]', ("a,b",)),
        ("panes", '{p = ["a"]}', {"p": ["a"]}),
        ("where", "a b", Path("a b")),
        ("label", "007", "007"),
    ],
)
def test_the_environment_is_read_by_the_options_type(option, text, value, demo, monkeypatch):
    monkeypatch.setenv(f"TRAINCORE_MY_DEMO__{option.upper()}", text)
    assert repr(getattr(Run("unused", plugins=["my-demo"]).plugins["my-demo"], option)) == repr(
        value
    )


def test_which_plugins_are_on(demo, monkeypatch):
    assert list(Run("unused").plugins) == ["console", "csv", "checkpoint"]
    assert list(Run("unused", plugins=[]).plugins) == []
    assert list(Run("unused", plugins=[Sink(), "csv", Sink()]).plugins) == ["Sink", "csv", "Sink-2"]
    assert "core_plugin_demo" not in sys.modules
    monkeypatch.setenv("TRAINCORE_PLUGINS", "my-demo, csv")
    monkeypatch.setenv("TRAINCORE_DISABLE", "console,slack")
    assert list(Run("unused").plugins) == ["csv", "checkpoint", "my-demo"]


def test_an_instance_answers_to_its_installed_name(demo, monkeypatch):
    from core_plugin_demo import Demo

    monkeypatch.setenv("TRAINCORE_PLUGINS", "my-demo")
    monkeypatch.setenv("TRAINCORE_MY_DEMO__B", "5")
    assert Run("unused", plugins=[Demo(c=1)]).plugins == {"my-demo": Demo(b=5, c=1)}
    with pytest.raises(ConfigError, match="at least 0"):
        Run("unused", plugins=[Demo(a=-1)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_as_editors_save_it(encoding, newline, demo, tmp_path):
    text = newline.join(["# é", "[plugins.my-demo]", 'label = "é"', 'd = "none"', ""])
    run = Run(tmp_path, plugins=["my-demo"], config=toml(tmp_path, text.encode(encoding)))
    assert (run.plugins["my-demo"].label, run.plugins["my-demo"].d) == ("é", None)


def test_a_table_does_not_turn_its_plugin_on(demo, tmp_path, caplog):
    assert Run(tmp_path, plugins=[], config=toml(tmp_path, "[plugins.my-demo]")).plugins == {}
    assert "'my-demo', which is off" in caplog.text


def plugin_with(**methods):
    return type("Mine", (), methods)()


def nothing(self):
    pass


def marked():
    return hookimpl(lambda self: None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plugins": ["cvs"]}, "no plugin named 'cvs'. Did you mean 'csv'"),
        ({"plugins": ["zebra"]}, "core-plugin-zebra"),
        ({"plugins": "csv"}, "Pass a list"),
        ({"plugins": ["csv", "csv"]}, "twice"),
        ({"plugins": [Sink]}, "Pass an instance"),
        ({"plugins": {"csv": True}}, "mapping of options"),
        ({"plugins": {"my-demo": {"rat": 1}}}, "no option 'rat'.*Did you mean 'rate'"),
        ({"plugins": {"my-demo": {"a": "1"}}}, "'a' of plugin 'my-demo' must be int"),
        ({"plugins": {"my-demo": {"a": True}}}, "must be int"),
        ({"plugins": {"my-demo": {"a": 1.5}}}, "must be int"),
        ({"plugins": {"my-demo": {"a": -1}}}, "at least 0"),
        ({"plugins": {"my-demo": {"keys": "loss"}}}, r"Sequence\[str\]"),
        ({"plugins": {"my-demo": {"mode": "low"}}}, "'min' | 'max'"),
        ({"plugins": [plugin_with(on_step_ends=marked())]}, "Did you mean 'on_step_end'"),
        ({"plugins": [plugin_with(on_step_end=hookimpl(lambda self, trainer: 0))]}, "trainer"),
        ({"plugins": [plugin_with(on_step_end=nothing)]}, "unmarked on_step_end"),
        ({"plugins": [object()]}, "has no hooks"),
        ({"plugins": [plugin_with(on_run_end=marked(), close_sink=marked())]}, "split it"),
        ({"plugins": [plugin_with(save_checkpoint=marked())]}, "also needs list_checkpoints"),
        ({"plugins": [plugin_with(on_run_end=marked(), validate=lambda self: 1 / 0)]}, "not ready"),
        ({"config": "[plugins.csv]\n\nkeys = [1,,]"}, r"traincore\.toml is not valid TOML.*line 3"),
        ({"config": '[plugins.csv]\na = "open'}, "line 2"),
        ({"config": "[csv]"}, r"\[plugins.NAME\]"),
        ({"config": 'plugins = ["csv"]'}, "only tables"),
        ({"config": "[plugins.chekpoint]"}, "Did you mean 'checkpoint'"),
        ({"config": "[plugins.checkpoint]\nkeep_last = '3'"}, r"must be int, but .*\.toml gives"),
        ({"config": "\n# \xe9".encode("latin-1")}, "not UTF-8, at line 2"),
        ({"config": "#" * 2**20 + "\n"}, "over 1,048,576 bytes"),
        ({"config": "a = " + "[" * 50_000}, "not valid TOML"),
        ({"resume": "must"}, "has no checkpoint"),
        ({"resume": "must", "plugins": []}, "needs a plugin that stores checkpoints"),
        ({"resume": "atuo"}, "there is nothing at"),
        ({"resume": True}, "resume must be"),
        ({"max_steps": 1.5}, "max_steps"),
        ({"grace": -1}, "grace"),
        ({"hparams": [1]}, "Pass a mapping"),
        ({"state": {"steps": 0}}, r"state\['steps'\].*plain dict"),
        ({"state": {"d": {"f": [print]}}}, r"state\['d'\]\['f'\]\[0\] cannot be stored"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_the_disk_changes(arguments, message, demo, tmp_path):
    if "config" in arguments:
        arguments = {"config": toml(tmp_path, arguments["config"])}
    with pytest.raises(ConfigError, match=message), Run(tmp_path / "run", **arguments):
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TRAINCORE_PLUGINS", "tensorbord", "Did you mean 'tensorboard'"),
        ("TRAINCORE_DISABLE", "consol", "Did you mean 'console'"),
        ("TRAINCORE_CHEKPOINT__KEEP_LAST", "1", "Did you mean 'checkpoint'"),
        ("TRAINCORE_CHECKPOINT__KEEP_LAST", "all", "TRAINCORE_CHECKPOINT__KEEP_LAST gives 'all'"),
        ("TRAINCORE_CONFIG", "absent.toml", "Cannot read the config file absent.toml"),
    ],
)
def test_a_mistake_in_the_environment_is_named(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=message):
        Run("unused")


def test_never_refuses_a_folder_that_holds_a_run(tmp_path):
    with Run(tmp_path, plugins=[], resume="never"):
        pass
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match="already holds a run"), Run(tmp_path, resume="never"):
        pass
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "requires", "message"),
    [
        ("import not_there", (), "fails on import: ModuleNotFoundError"),
        (DEMO, ["traincore>=7"], "needs traincore>=7"),
        (DEMO.replace("write_records", "write_record"), (), "write_record, which is not a hook"),
        (DEMO.replace("self, records", "self, rows"), (), "rows"),
    ],
    ids=["import", "version", "hook", "argument"],
)
def test_a_broken_plugin_is_named_by_distribution_and_harms_no_other_run(
    source, requires, message, site
):
    install(site, "core-plugin-bad", source, {"bad": "Demo"}, requires)
    with pytest.raises(ConfigError, match=rf"core-plugin-bad 1\.2.*{message}"):
        Run("unused", plugins=["bad"])
    assert "csv" in Run("unused").plugins


def test_two_distributions_cannot_claim_one_name(site):
    install(site, "other-csv", DEMO, {"csv": "Demo"})
    with pytest.raises(ConfigError, match=r"core-plugin-csv 0\.1\.0 and other-csv 1\.2"):
        Run("unused", plugins=["csv"])


def test_any_text_for_any_option_gives_a_value_or_our_own_error(demo):
    from core_plugin_demo import Demo

    @given(st.text("[]{}=,.'\"1e-+ anfi_\n"), st.sampled_from(list(options_of(Demo).values())))
    def check(text, option):
        try:
            value = option.accept("demo", Setting(text, "a test", is_text=True))
        except ConfigError:
            return
        assert option.accept("demo", Setting(value, "a test")) in (value, None)

    check()


@dataclass
class Optimizer:
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)


def test_hparams_may_be_nested_dataclasses_and_namespaces(tmp_path):
    hparams = Namespace(optimizer=Optimizer(), data=Path("a"), seed=None, loss=nothing)
    with Run(tmp_path, plugins=[], hparams=hparams):
        pass
    assert traincore.read_run(tmp_path).hparams == {
        "optimizer": {"lr": 0.1, "betas": [0.9, 0.99]},
        "data": "a",
        "seed": None,
        "loss": "<function nothing>",
    }


def test_secrets_reach_no_file_message_or_sink(demo, tmp_path, monkeypatch, caplog):
    secrets = ["opt-3f9a1c77", "hp-88d1e0b2", "env-5c2e7a90", "pw-0b7d44aa", "arg-61fe2d3c"]
    monkeypatch.setenv("SOME_API_KEY", secrets[2])
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", secrets[4], "--lr", "1"])
    hparams = {
        "copy": f"see {secrets[0]} {secrets[1]} {secrets[2]}",
        "login": {"apiKey": secrets[1]},
        "database": f"postgres://me:{secrets[3]}@db/x",
        "arguments": secrets[4],
        "eos_token": "</s>",
        "max_tokens": 5,
    }
    sink = Sink()
    plugins = {"my-demo": {"hook_url": secrets[0]}, "checkpoint": {}, "sink": sink}

    def script():
        with run:
            list(run.train([0]))
            run.log({"x": 1})
            run.alert(secrets[0])
            raise RuntimeError(secrets[1])

    run = Run(tmp_path, hparams=hparams, plugins=plugins)
    with pytest.raises(RuntimeError):
        script()
    with pytest.raises(ConfigError) as refusal:
        Run(tmp_path, plugins={"my-demo": {"hook_url": ["never-shown"]}})
    shown = [files_in(tmp_path), caplog.text, vars(sink), vars(sink.outcome), run.plugins, refusal]
    assert "cannot reach [hidden]" in caplog.text
    assert [secret for secret in [*secrets, "never-shown"] if secret in repr(shown)] == []
    assert (run.hparams["eos_token"], run.hparams["max_tokens"]) == ("</s>", 5)
    command = traincore.read_run(tmp_path).attempts[0]["command"]
    assert command == ["train.py", "--hf-token", "[hidden]", "--lr", "1"]
