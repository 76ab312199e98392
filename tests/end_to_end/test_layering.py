import ast
import sys
from pathlib import Path

import pytest

import traincore

ROOT = Path(__file__).parents[2]


def imports_in(folder):
    """Each imported module, and each name taken from a module, in dotted form."""
    found = set()
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Import(names=names):
                    found |= {alias.name for alias in names}
                case ast.ImportFrom(module=module, names=names, level=0):
                    found |= {f"{module}.{alias.name}" for alias in names}
                case ast.Attribute(value=ast.Name(id="traincore"), attr=name):
                    found.add(f"traincore.{name}")
    assert found
    return found


def test_the_core_imports_no_plugin_and_no_vendor():
    packages = {name.split(".")[0] for name in imports_in(ROOT / "core/src")}
    allowed = {"traincore", "pluggy", "click", "torch", "numpy", "packaging"}
    assert packages - set(sys.stdlib_module_names) <= allowed


@pytest.mark.parametrize("plugin", sorted((ROOT / "plugins").iterdir()), ids=lambda path: path.name)
def test_a_plugin_imports_only_public_names_and_no_other_plugin(plugin):
    (package,) = (plugin / "src").glob("traincore_*")
    ours = {name for name in imports_in(package) if name.startswith("traincore")}
    foreign = {name for name in ours if name.split(".")[0] != package.name}
    public = {f"traincore.{name}" for name in (*traincore.__all__, "__version__")}
    assert foreign <= public | {"traincore"}
