"""Decides which tests get the marker `slow`, which `make check` leaves out.

A test is slow if it starts a process or a server, itself or through a fixture or a function in
`tests/`. So are property tests, and all but the first case of a parametrized test. To leave out
one more, mark it `@pytest.mark.slow`, or add a pattern below. `make check ARGS=--durations=30`
shows the candidates.
"""

import functools
import inspect
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from hypothesis import is_hypothesis_test

TESTS = Path(__file__).parents[1]

# Glob patterns of test ids.
SLOW_IDS = (
    "tests/end_to_end/*",
    "tests/plugins/checkpoint/*mirror*",  # the mirror's client runs in a process of its own
    "*worker*",  # so do a loader's workers
    # These resume at every boundary, or import large libraries.
    *(f"tests/core/data/test_{name}.py::*" for name in ("accelerate", "streaming", "loaders")),
    *(f"tests/core/data/test_{name}.py::*" for name in ("loader_state", "several_runs")),
    *(f"tests/core/state/test_{name}.py::*" for name in ("attributes", "optimizers")),
    "tests/core/changes/test_on_change.py::test_a_*",
    "tests/core/loop/test_loop_shapes.py::*",
    "*::test_any_field_of_a_manifest_*",
    "*::test_the_manuals_code_runs",
    # Lightning is imported in a process of its own.
    *(f"tests/plugins/lightning/*_{name}.py::*" for name in ("fabric", "resume", "trainer")),
)

# Code that uses one of these names starts a process or a server.
SLOW_NAMES = frozenset({"subprocess", "Child", "NotebookClient", "Standin", "point_wandb_at"})

FAST_CASES_PER_TEST = 1


def slow_among(items):
    cases = Counter()
    for item in items:
        cases[test := (item.parent, item.originalname)] += 1
        if cases[test] > FAST_CASES_PER_TEST or _is_slow(item):
            yield item


def _is_slow(item):
    if is_hypothesis_test(item.function) or any(fnmatchcase(item.nodeid, it) for it in SLOW_IDS):
        return True
    owners = (item.cls, item.module)
    fixtures = [getattr(owner, name, None) for owner in owners for name in item.fixturenames]
    return any(not SLOW_NAMES.isdisjoint(names_used_by(it)) for it in (item.function, *fixtures))


def names_used_by(thing):
    """The global and attribute names in a function or class, and in the test code that it uses."""
    names, seen, waiting = set(), set(), [thing]
    while waiting:
        thing = inspect.unwrap(waiting.pop())
        is_code = inspect.isfunction(thing) or inspect.isclass(thing)
        if is_code and thing not in seen:
            seen.add(thing)
            own_names, used = _direct_uses(thing)
            names |= own_names
            waiting += used
    return names


@functools.cache
def _direct_uses(thing):
    if inspect.isclass(thing):
        if not _is_in_tests(getattr(inspect.getmodule(thing), "__file__", None)):
            return set(), []
        return {thing.__name__}, [*thing.__bases__, *vars(thing).values()]
    if not _is_in_tests(thing.__code__.co_filename):
        return set(), []
    names = set(_names_in(thing.__code__))
    found = [thing.__globals__.get(name) for name in names]
    modules = [it for it in found if inspect.ismodule(it)]
    ours = [module for module in modules if _is_in_tests(getattr(module, "__file__", None))]
    found += [vars(module).get(name) for module in ours for name in names]
    return names, [it for it in found if not inspect.ismodule(it)]


def _names_in(code):
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)


def _is_in_tests(file):
    return file is not None and Path(file).is_relative_to(TESTS)
