import json
import subprocess
import sys

from click.testing import CliRunner

from support.distributions import install
from traincore._cli import main


def traincore(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_listing_imports_no_torch_plugin_or_sdk():
    command = [sys.executable, "-X", "importtime", "-m", "traincore", "list-plugins", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "wandb", "tqdm", "pluggy"}
    assert not [name for name in imported if name.startswith("traincore_")]
    assert {
        "name": "csv",
        "version": "0.1.0",
        "distribution": "core-plugin-csv",
        "summary": "Writes the run's history to metrics.csv.",
    } in json.loads(done.stdout)


def test_check_reports_each_broken_plugin_and_goes_on(site):
    assert traincore("list-plugins", "--check").exit_code == 0
    install(site, "a-broken", "raise SystemExit('no licence')", {"a": "A"})
    install(site, "z-broken", "class Z: pass", {"z": "Z"})
    assert traincore("list-plugins").exit_code == 0
    result = traincore("list-plugins", "--check", "--json")
    errors = {row["name"]: row["error"] for row in json.loads(result.stdout) if row["error"]}
    assert (result.exit_code, list(errors)) == (1, ["a", "z"])
    assert "no licence" in errors["a"]
    assert "z-broken 1.2, has no hooks" in traincore("list-plugins", "--check").stdout


def test_one_plugins_hooks_and_options():
    output = traincore("list-plugins", "checkpoint").stdout
    assert "  save_checkpoint\n" in output
    assert "  keep_last: int = 3\n      Keep the newest N.\n" in output
    assert "  mode: 'min' | 'max' = 'min'\n" in output
    result = traincore("list-plugins", "chekpoint")
    assert (result.exit_code, "Did you mean 'checkpoint'" in result.stderr) == (1, True)


def test_a_plugins_command_is_imported_only_when_called(site):
    source = "import click\nhello = click.Command('hello', callback=lambda: print('hi'))"
    install(site, "greeter", source, {"hello": "hello"}, group="traincore.commands")
    assert "hello" in traincore("--help").stdout
    assert "greeter" not in sys.modules
    assert traincore("hello").stdout == "hi\n"
