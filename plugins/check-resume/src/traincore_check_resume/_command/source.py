"""Reading the script's source, to tell which variables can affect a step."""

import ast
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

_REPORTING = frozenset(
    {"print", "log", "info", "debug", "write", "set_postfix", "set_description", "add_scalar"}
)
_COLLECTING = frozenset({"append", "extend", "update", "reset", "clear"})
_ARITHMETIC = frozenset({"len", "sum", "min", "max", "mean", "round", "float", "int", "item"})


class ForStatement:
    """A `for` statement that is about to get its next item."""

    def __init__(self, node: ast.For) -> None:
        self.targets = _names(node.target, ast.Store)
        self.reassigned = {name for each in node.body for name in _names(each, ast.Store)}
        self.overwritten = _assigned_before_use(node.body, set())
        """The variables that the body sets before it reads them."""
        is_enumerated = any(_callee(call) == "enumerate" for call in ast.walk(node.iter))
        self.counter = self.targets[0] if is_enumerated and self.targets else None


def loop_at(file: str, line: int) -> ForStatement | None:
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            return ForStatement(node)
    return None


def is_only_reported(file: str, name: str, seen: frozenset[str] = frozenset()) -> bool:
    """Whether the file only adds to the variable and prints or logs it, as with a running total."""
    uses = [it for it in ast.walk(_parse(file)) if isinstance(it, ast.Name) and it.id == name]
    reads = (use for use in uses if isinstance(use.ctx, ast.Load))
    return bool(uses) and all(_is_report(file, read, seen | {name}) for read in reads)


def _is_report(file: str, read: ast.Name, seen: frozenset[str]) -> bool:
    for node in _ancestors(file, read):
        if isinstance(node, ast.Call):
            receiver = getattr(node.func, "value", None)
            if _callee(node) in _REPORTING or (receiver is read and _callee(node) in _COLLECTING):
                return True
            if _callee(node) not in _ARITHMETIC:
                return False
        elif isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {name for target in targets for name in _names(target, ast.Store)}
            return bool(names) and all(is_only_reported(file, it, seen) for it in names - seen)
        elif isinstance(node, ast.stmt):
            break
    return False


def _assigned_before_use(body: Sequence[ast.stmt], read: set[str]) -> set[str]:
    assigned: set[str] = set()
    for statement in body:
        if isinstance(statement, ast.With):
            read.update(name for item in statement.items for name in _names(item, ast.Load))
            assigned |= _assigned_before_use(statement.body, read)
        elif isinstance(statement, ast.Assign):
            read.update(_names(statement, ast.Load))
            assigned |= set(_names(statement, ast.Store)) - read
        else:
            read.update(_names(statement, ast.expr_context))
    return assigned


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[str]:
    return [
        it.id for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, context)
    ]


def _callee(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _ancestors(file: str, node: ast.AST) -> Iterator[ast.AST]:
    parents = _parents(_parse(file))
    while node in parents:
        yield (node := parents[node])


@cache
def _parents(tree: ast.Module) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _parse(file: str) -> ast.Module:
    """Code with no readable source, such as that of `python -c`, is taken to be empty."""
    try:
        return _parse_source(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.parse("")


@cache
def _parse_source(source: bytes) -> ast.Module:
    return ast.parse(source)
