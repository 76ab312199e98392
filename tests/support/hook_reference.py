"""Makes docs/hooks.md from the docstrings of the hook specifications. `make docs` runs it."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from traincore._plugins.hookspecs import FAMILIES, hooks_of

PAGE = Path(__file__).parents[2] / "docs" / "hooks.md"

DIAGRAM = """\
TRAINING THREAD                                    EACH SINK'S OWN THREAD
setup and control hooks, and store hooks in [ ]

Run(...)
  add_hookspecs
  configure_run
  validate()
with run:
  [prepare_folder]
  [inspect_entry]              for each entry
  [list_checkpoints]
  [load_checkpoint]            on a resume
  load_state_dict()            on a resume
  [check_snapshot]
  [set_aside_checkpoints]      on a restart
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

with no live run, in a command:
  [rewind_checkpoints]         in a rewind
  [publish_folder]             after a rewind or a report
  [fork_checkpoint]            in a fork
"""

_OPENING = f"""\
<!-- Made from the docstrings by `make docs`. Edit those, not this. -->

# Hooks

A plugin is an object with some of the methods below, each marked with `@traincore.hookimpl`. A
method takes any subset of its hook's arguments, by name. To start one, see
[Writing a plugin](writing-plugins.md). The arguments' types are in the
[API reference](api.md#what-hooks-are-given).

## The order, and the threads

```
{DIAGRAM}```

`validate`, `state_dict` and `load_state_dict` are optional plain methods, and need no mark. An
evaluation may also stand inside a step, or outside any epoch. With several ranks, control hooks run
on each, and sinks on rank 0 only.
"""


def render():
    parts = [_OPENING.rstrip()]
    for name, family in FAMILIES.items():
        parts += [f"## {name.capitalize()} hooks", inspect.getdoc(family)]
        for hook in hooks_of(family):
            function = getattr(family, hook)
            code = f"```python\ndef {_signature(function)}\n```"
            parts += [f"### `{hook}`", code, inspect.getdoc(function)]
    return "\n\n".join(parts) + "\n"


def _signature(function):
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = re.sub(r"(?<=\w)=", " = ", ast.unparse(node.args))
    # The specifications cannot import `Run`, so they name its type with a type variable.
    return f"{node.name}({arguments}) -> {ast.unparse(node.returns)}".replace("RunT", "Run")


if __name__ == "__main__":
    PAGE.write_text(render())
