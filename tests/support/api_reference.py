"""Makes docs/api.md from the docstrings of the public names. `make docs` runs it.

A field or attribute is documented by a string on the line after it, or by its option's `help`.
"""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import traincore
import traincore.testing
from traincore._plugins import hookspecs

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
PACKAGE = "traincore"

# A name goes in the section that lists the longest start of its module's name.
SECTIONS = {
    "The run": ("_run.",),
    "Ready-made loops": ("_recipes.",),
    "Media": ("_media.",),
    "Reading a run": ("_checkpointing.", "_folder.run_file", "_history.", "_status."),
    "Errors": ("_types.errors",),
    "What hooks are given": (
        "_types.events",
        "_types.records",
        "_types.checkpoints",
        "_history.sink_info",
    ),
    "Writing a plugin": ("",),
    "Testing a plugin": ("testing.",),
}

_OPENING = """\
<!-- Made from the docstrings by `make docs`. Edit those, not this. -->

# API reference

Every public name. Those under "Testing a plugin" are in `traincore.testing`, and the rest are in
`traincore`. The methods that a plugin may implement are in [Hooks](hooks.md)."""

_LINE_LENGTH = 100


class Member(NamedTuple):
    name: str
    declaration: str
    doc: str
    is_method: bool = False


def public_names():
    return {
        name: getattr(module, name)
        for module in (traincore, traincore.testing)
        for name in module.__all__
    }


def undocumented():
    """The public names and members that have no docstring."""
    missing = []
    for name, thing in public_names().items():
        if not _doc(name, thing):
            missing.append(name)
        if inspect.isclass(thing):
            missing += [f"{name}.{member.name}" for member in _members(thing) if not member.doc]
    return missing


def render():
    names = public_names()
    sections = {title: [] for title in SECTIONS}
    for name, thing in names.items():
        sections[_section_of(thing)].append(name)
    contents = [
        f"| {title} | {', '.join(f'[`{name}`](#{name.lower()})' for name in listed)} |"
        for title, listed in sections.items()
    ]
    parts = [_OPENING, "\n".join(["| section | names |", "|---|---|", *contents])]
    for title, listed in sections.items():
        parts.append(f"## {title}")
        for name in listed:
            parts += _entry(name, names[name])
    return "\n\n".join(filter(None, parts)) + "\n"


def _section_of(thing):
    module = thing.__module__.removeprefix(f"{PACKAGE}.")
    titles = {start: title for title, starts in SECTIONS.items() for start in starts}
    return titles[max(filter(module.startswith, titles), key=len)]


def _entry(name, thing):
    yield f"### `{name}`"
    if inspect.isclass(thing):
        yield from _class_declaration(thing)
    elif inspect.isfunction(thing):
        yield _code(_signature(f"def {name}", _tree(thing)))
    yield _markdown(_doc(name, thing))
    members = _members(thing) if inspect.isclass(thing) else []
    if rows := [_row(member) for member in members if not member.is_method]:
        yield "\n".join(["| attribute | meaning |", "|---|---|", *rows])
    for member in members:
        if member.is_method:
            yield from (f"#### `{name}.{member.name}`", _code(member.declaration))
            yield _markdown(member.doc)


def _doc(name, thing):
    """From the source, because a dataclass and a named tuple make up a `__doc__` if it has none."""
    if inspect.isclass(thing) or inspect.isfunction(thing):
        return ast.get_docstring(_tree(thing)) or ""
    markers = _members_in(ast.parse(inspect.getsource(hookspecs)).body)  # they are instances
    return next((member.doc for member in markers if member.name == name), "")


def _tree(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _is_public(kind):
    return kind in public_names().values()


def _our_classes(kind):
    """The class and its bases from traincore, the most basic first."""
    return [base for base in reversed(kind.__mro__) if base.__module__.startswith(PACKAGE)]


def _members(kind):
    """Its public members, without those that it only inherits from a public base."""
    elsewhere = {base for it in kind.__mro__[1:] if _is_public(it) for base in it.__mro__}
    members = {}
    for base in _our_classes(kind):
        if base not in elsewhere:
            members |= {member.name: member for member in _declared_in(_tree(base))}
    inherited = {
        member.name
        for base in _our_classes(kind)
        if base in elsewhere
        for member in _declared_in(_tree(base))
    }
    return [member for member in members.values() if member.doc or member.name not in inherited]


def _declared_in(class_node):
    found = {}
    for member in _members_in(class_node.body):
        if not member.name.startswith("_"):
            found.setdefault(member.name, member)  # a property comes before its setter
    return found.values()


def _members_in(statements, in_constructor=False):
    for node, following in pairwise([*statements, None]):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            yield from _attributes(node, following, in_constructor)
        elif in_constructor or not isinstance(node, ast.FunctionDef):
            continue
        elif node.name == "__init__":
            yield from _members_in(node.body, in_constructor=True)
        elif _has_decorator(node, "hookimpl"):
            continue  # hooks.md describes the hook
        elif _has_decorator(node, "overload"):
            continue
        elif _has_decorator(node, "property"):
            declaration = f"{node.name}: {ast.unparse(node.returns)}"
            yield Member(node.name, declaration, ast.get_docstring(node) or "")
        else:
            declaration = _signature(f"def {node.name}", node)
            yield Member(node.name, declaration, ast.get_docstring(node) or "", is_method=True)


def _has_decorator(function, name):
    return any(name in ast.unparse(decorator) for decorator in function.decorator_list)


def _attributes(assignment, following, in_constructor):
    match following:
        case ast.Expr(value=ast.Constant(value=str(text))):
            doc = inspect.cleandoc(text)
        case _:
            keywords = getattr(assignment.value, "keywords", ())
            doc = "".join(keyword.value.value for keyword in keywords if keyword.arg == "help")
    is_annotated = isinstance(assignment, ast.AnnAssign)
    annotation = f": {ast.unparse(assignment.annotation)}" if is_annotated else ""
    for target in [assignment.target] if is_annotated else assignment.targets:
        for part in target.elts if isinstance(target, ast.Tuple) else [target]:
            match part:
                case ast.Name(id=name) if not in_constructor:
                    yield Member(name, name + annotation, doc)
                case ast.Attribute(value=ast.Name(id="self"), attr=name):
                    yield Member(name, name + annotation, doc)


def _class_declaration(kind):
    """Its constructor's signature, if it has one with arguments, and its public bases."""
    for node in _tree(kind).body:
        is_constructor = isinstance(node, ast.FunctionDef) and node.name in ("__init__", "__new__")
        if is_constructor and _parameters(node):
            yield _code(_signature(kind.__name__, node, with_result=False))
    if bases := [f"`{base.__name__}`" for base in _public_bases(kind)]:
        yield f"A subclass of {' and '.join(bases)}."


def _public_bases(kind):
    for base in kind.__bases__:
        if _is_public(base) or (base.__module__ == "builtins" and base not in (object, tuple)):
            yield base
        else:
            yield from _public_bases(base)


def _signature(head, function, with_result=True):
    parameters = _parameters(function)
    result = f" -> {ast.unparse(function.returns)}" if with_result and function.returns else ""
    line = f"{head}({', '.join(parameters)}){result}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{head}(", *(f"    {it}," for it in parameters), f"){result}"])


def _parameters(function):
    def spell(argument, default=None, stars=""):
        return stars + ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = list(map(spell, positional, defaults))
    if given.vararg or given.kwonlyargs:
        parameters.append(spell(given.vararg, stars="*") if given.vararg else "*")
    parameters += map(spell, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parameters.append(spell(given.kwarg, stars="**"))
    return [parameter for parameter in parameters if parameter not in ("self", "cls")]


def _markdown(doc):
    """The docstring, with its `Args:` section as a list."""

    def as_list(section):
        items = textwrap.dedent(section[1])
        return re.sub(r"^(\*{0,2}\w+):", r"- `\1`:", items, flags=re.M).replace("\n    ", "\n  ")

    return re.sub(r"^Args:\n((?: {4}.*\n?)+)", as_list, doc, flags=re.M)


def _code(text):
    return f"```python\n{text}\n```"


def _row(member):
    cells = (f"`{member.declaration}`", " ".join(member.doc.split()))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(render())
    for name in undocumented():
        print(f"{name} has no docstring.")
