"""`traincore new-plugin`."""

import keyword
import re
import shutil
from importlib.metadata import distributions
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

import click

from traincore._plugins.config import variable_stem
from traincore._plugins.discovery import FIRST_PARTY, Catalog
from traincore._types.errors import ConfigError
from traincore._version import __version__

_PREFIX = "core-plugin-"
_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_LONGEST_NAME = 40
_SUMMARIES = {
    "sink": "Writes the run's numbers as JSON lines.",
    "control": "Logs the best value of a metric so far, and alerts when it is beaten.",
}


@click.command("new-plugin")
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(list(_SUMMARIES)),
    default="sink",
    show_default=True,
    help="A sink sends what a run logs somewhere. A control acts inside the loop.",
)
def command(name: str, kind: str) -> None:
    """Make ./core-plugin-NAME: a working plugin with its tests, ready to be changed."""
    _check_is_usable(name)
    _check_is_free(name)
    folder = Path(_PREFIX + name)
    _write_new(folder, _render(name, kind))
    click.echo(
        f"Made {folder}. The plugin is in src/{_module(name)}/__init__.py. Next:\n\n"
        f"  cd {folder}\n"
        '  pip install -e ".[dev]"\n'
        "  pytest\n\n"
        f'Then turn it on with plugins=["{name}"], or with TRAINCORE_PLUGINS={name}.'
    )


def _module(name: str) -> str:
    return "traincore_" + name.replace("-", "_")


def _check_is_usable(name: str) -> None:
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-").removeprefix(_PREFIX)
    is_plain_usable = _NAME.fullmatch(plain) and len(plain) <= _LONGEST_NAME
    if is_plain_usable and plain == name:
        return
    rule = (
        f"its package gets the prefix {_PREFIX} anyway"
        if name.startswith(_PREFIX)
        else f"it must be up to {_LONGEST_NAME} of a-z, 0-9 and single hyphens inside, and start "
        "with a letter"
    )
    example = plain if is_plain_usable and name.isascii() else "my-sink"
    raise ConfigError(f"A plugin cannot be named {name[:80]!r}: {rule}. Try {example!r}.")


def _check_is_free(name: str) -> None:
    owners = [
        # By their variables, which cannot tell `my_sink` from `my-sink`.
        *(p.origin() for p in Catalog().installed if variable_stem(p.name) == variable_stem(name)),
        *(f"the installed {found.name}" for found in distributions(name=_PREFIX + name)),
    ]
    if name in FIRST_PARTY:
        owners.append("one of traincore's own plugins")
    if find_spec(_module(name)) is not None:
        owners.append(f"the module {_module(name)}")
    if owners:
        raise ConfigError(f"The name {name!r} is taken by {owners[0]}. Choose another.")


def _render(name: str, kind: str) -> dict[str, str]:
    module = _module(name)
    sources = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        ".gitignore": "gitignore",
        f"src/{module}/__init__.py": f"{kind}.py",
        f"tests/test_{module.removeprefix('traincore_')}.py": f"test_{kind}.py",
    }
    templates = {
        path: (files(__package__) / "templates" / f"{source}.in").read_text(encoding="utf-8")
        for path, source in sources.items()
    }
    major, minor = map(int, __version__.split(".")[:2])
    values = {
        "name": name,
        "module": module,
        "class": _class_name(name, templates[f"src/{module}/__init__.py"]),
        "summary": _SUMMARIES[kind],
        "versions": f">={major}.{minor},<{major + 1 if major else f'0.{minor + 1}'}",
        "variable": variable_stem(name),
    }
    rendered = {path: Template(text).substitute(values) for path, text in templates.items()}
    return rendered | {f"src/{module}/py.typed": ""}


def _class_name(name: str, source: str) -> str:
    camel = "".join(map(str.capitalize, name.split("-")))
    is_unfit = len(camel) == 1 or keyword.iskeyword(camel) or camel in re.findall(r"\w+", source)
    return f"{camel}Plugin" if is_unfit else camel


def _write_new(folder: Path, contents: dict[str, str]) -> None:
    try:
        folder.mkdir()
        try:
            for path, text in contents.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except FileExistsError:
        raise ConfigError(f"{folder} already exists. Move it, or choose another name.") from None
    except OSError as error:
        raise ConfigError(
            f"Cannot write {folder}: {error.strerror}. Run this in a folder that you can write to."
        ) from error
