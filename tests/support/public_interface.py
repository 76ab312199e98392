"""Lists all that users and plugins may rely on, a line for each thing that must not vanish.

`make docs` records additions. It keeps the lines of things that are gone: to drop a promise,
delete its line.
"""

import dataclasses
import dis
import inspect
from pathlib import Path

import click

import traincore
import traincore.testing
from traincore._cli import main
from traincore._plugins.discovery import FIRST_PARTY, Catalog
from traincore._plugins.hookspecs import FAMILIES, hooks_of
from traincore._plugins.options import options_of

LIST = Path(__file__).parents[1] / "core" / "public_interface.txt"


def recorded():
    return set(LIST.read_text().splitlines())


def current():
    lines = {*_commands("traincore", main)}
    for module in (traincore, traincore.testing):
        for name in module.__all__:
            lines |= {*_thing(f"{module.__name__}.{name}", getattr(module, name))}
    for family_name, family in FAMILIES.items():
        for hook in hooks_of(family):
            _, *arguments = inspect.signature(getattr(family, hook)).parameters
            line = f"{family_name} hook {hook}"
            lines |= {line, *(f"{line}({name})" for name in arguments)}
    for name in FIRST_PARTY:
        options = options_of(Catalog().find(name).load())
        lines |= {f"plugin {name}", *(f"plugin {name}: {option}" for option in options)}
    return lines


def _thing(path, thing):
    yield path
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        yield from _arguments(path, thing)
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("traincore")]
        for base in thing.__mro__[1:-1]:
            if not base.__name__.startswith("_") and (
                base in ours or base.__module__ == "builtins"
            ):
                yield f"{path} is {base.__name__}"
        for name in (name for base in ours for name in _members(base)):
            if not name.startswith("_"):
                member = inspect.getattr_static(thing, name, None)
                yield from _thing(f"{path}.{name}", member if inspect.isfunction(member) else None)


def _members(kind):
    """With the attributes that its constructor sets."""
    yield from (*vars(kind), *inspect.get_annotations(kind))
    if not dataclasses.is_dataclass(kind) and inspect.isfunction(vars(kind).get("__init__")):
        yield from (
            it.argval for it in dis.get_instructions(kind.__init__) if it.opname == "STORE_ATTR"
        )


def _arguments(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters, 1):
        if parameter.name.startswith("_"):
            continue
        yield f"{path}({parameter.name})"
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({parameter.name}) comes at {place}"


def _commands(path, command):
    yield f"command {path}"
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            line = f"command {path} {flag if flag.startswith('-') else flag.upper()}"
            yield line
            yield from (f"{line} {choice}" for choice in getattr(parameter.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _commands(f"{path} {name}", command.get_command(context, name))


if __name__ == "__main__":
    before, now = recorded() if LIST.exists() else set(), current()
    LIST.write_text("".join(f"{line}\n" for line in sorted(before | now)))
    print(f"{len(now - before)} added.", *(f"gone: {it}" for it in sorted(before - now)), sep="\n")
