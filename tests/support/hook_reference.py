"""Makes docs/hooks.md from the docstrings of the hooks and of what they are given.

To bring the page up to date: python tests/support/hook_reference.py
"""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

import traincore
from traincore._plugins.hookspecs import FAMILIES, hooks_of

PAGE = Path(__file__).parents[2] / "docs" / "hooks.md"
COMMAND = "python tests/support/hook_reference.py"

DIAGRAM = """\
TRAINING THREAD                                    EACH SINK'S OWN THREAD
control hooks, and store hooks in [ ]

Run(...)
  validate()
with run:
  [prepare_folder]
  [list_checkpoints]
  [load_checkpoint]            on a resume
  load_state_dict()            on a resume
  [check_snapshot]
  [open_store]
  on_run_start                                     open_sink
  each epoch:                                      |
    on_epoch_start                                 |
    each step:                                     | in rounds, every second or two:
      on_step_start                                |
      each batch:                                  |
        on_batch_start                             |
        (the loop's body)                          |
        on_batch_end                               |
      on_step_end              --- a record --->   |   write_records
      (a boundary)                                 |   handle_event
    each evaluation:                               |   flush_sink
      on_evaluation_start                          |
      (each batch, as above)                       |
      on_evaluation_finishing  --- a record --->   |
      on_evaluation_end                            |
    on_epoch_end               --- a record --->   |
    (a boundary)                                   |
  at a boundary that saves:                        |
    on_checkpoint_start                            |
    state_dict()                                   |
    [save_checkpoint]          on rank 0           |
    [save_shards]              on the others       |
    on_checkpoint_saved        --- an event --->   |
leaving the with block:                            |
  [wait_for_checkpoints]                           |
  on_run_end                                       |
  [close_store]                                    close_sink
"""

_OPENING = f"""\
<!-- Made from the docstrings by `{COMMAND}`. Edit those, not this. -->

# Hooks

A plugin is an object with some of the methods below, each marked with `@traincore.hookimpl`. A
method takes any subset of its hook's arguments, by name. To start one, see
[Writing a plugin](writing-plugins.md).

## The order, and the threads

```
{DIAGRAM}```

`validate`, `state_dict` and `load_state_dict` are optional plain methods, and need no mark. An
evaluation may also stand inside a step, or outside any epoch. With several ranks, control hooks run
on each, and sinks on rank 0 only.
"""

_ARGUMENT_TYPES = (
    *("SinkInfo", "Record", "Dashboard", "Event", "PassStarted", "Progress", "PassEnded", "Alert"),
    *("CheckpointSaved", "Outcome", "Checkpoint", "Snapshot"),
)


def render():
    parts = [_OPENING.rstrip()]
    for name, family in FAMILIES.items():
        parts += [f"## {name.capitalize()} hooks", inspect.getdoc(family)]
        for hook in hooks_of(family):
            function = getattr(family, hook)
            signature = _signature(_tree(function), with_self=True)
            parts += [f"### `{hook}`", f"```python\ndef {signature}\n```", inspect.getdoc(function)]
    parts += [
        "## What the hooks are given",
        "Each is a name in `traincore`. `Dashboard` is a base class for sinks. For `Run`, see\n"
        "[A control](writing-plugins.md#a-control), and for the media types, [Media](media.md).",
    ]
    for name in _ARGUMENT_TYPES:
        kind = getattr(traincore, name)
        rows = [row for base in reversed(kind.__mro__) for row in _members(base)]
        table = "\n".join(["| member | meaning |", "|---|---|", *rows])
        parts += [f"### `{name}`", inspect.getdoc(kind), table]
    return "\n\n".join(parts) + "\n"


def _tree(thing):
    return ast.parse(inspect.cleandoc("\n" + inspect.getsource(thing))).body[0]


def _signature(function, *, with_self):
    arguments = re.sub(r"(?<=\w)=", " = ", ast.unparse(function.args))
    if not with_self:
        arguments = arguments.removeprefix("self").removeprefix(", ")
    return f"{function.name}({arguments}) -> {ast.unparse(function.returns)}"


def _members(kind):
    if not kind.__module__.startswith("traincore"):
        return
    for node, following in pairwise([*_tree(kind).body, None]):
        if isinstance(node, ast.AnnAssign):
            member = f"{node.target.id}: {ast.unparse(node.annotation)}"
            helps = [k.value.value for k in getattr(node.value, "keywords", ()) if k.arg == "help"]
            meaning = following.value.value if isinstance(following, ast.Expr) else "".join(helps)
        elif isinstance(node, ast.FunctionDef):
            meaning = ast.get_docstring(node) or ""
            is_property = bool(node.decorator_list)
            member = (
                f"{node.name}: {ast.unparse(node.returns)}"
                if is_property
                else _signature(node, with_self=False)
            )
        else:
            continue
        if not member.startswith("_"):
            cells = (f"`{member}`", " ".join(meaning.split()))
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(render())
