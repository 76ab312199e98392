"""A new environment that sees this one's packages, so that pip can install into it offline."""

import gc
import json
import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from support.processes import Child

OFFLINE = "--no-index --no-build-isolation --no-cache-dir --disable-pip-version-check"
_OURS = ("traincore", "core_plugin", "_editable")


class BorrowedEnvironment:
    def __init__(self, folder, *, with_traincore=True):
        venv.create(folder, symlinks=True)
        self._bin = folder / "bin"
        (borrowed := folder / "borrowed").mkdir()
        for item in Path(sysconfig.get_path("purelib")).iterdir():
            if with_traincore or not item.name.startswith(_OURS):
                (borrowed / item.name).symlink_to(item)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})")
        self._add_command("mypy")
        if with_traincore:
            self._add_command("traincore")
            self._add_command("pip", f"{OFFLINE} --no-deps")

    def run(self, script, cwd):
        """Run shell commands, as if the environment were active. Returns their output."""
        done = subprocess.run(
            ["bash", "-euc", script],
            cwd=cwd,
            env=self._variables(),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout

    def run_module(self, command, cwd):
        """Like `python -m COMMAND`, but forked from a process that has imported torch."""
        path = json.loads(
            self.run("python -c 'import json, sys; print(json.dumps(sys.path))'", cwd)
        )
        with Child(_run_module, shlex.split(command), cwd, path, self._variables()) as child:
            child.wait(timeout=300)
        assert child.code == 0, f"{command}\n{child.output}"
        return child.output

    def _add_command(self, name, flags=""):
        python = shlex.quote(str(self._bin / "python"))
        (self._bin / name).write_text(f'#!/bin/sh\nexec {python} -m {name} "$@" {flags}\n')
        (self._bin / name).chmod(0o755)

    def _variables(self):
        return {name: value for name, value in os.environ.items() if "PYTEST" not in name} | {
            "PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a plugin's author has none of ours
        }


def _run_module(arguments, cwd, path, variables):
    gc.freeze()
    for name in [name for name in sys.modules if name.startswith("traincore")]:
        del sys.modules[name]  # so that the environment's own copy is used
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, sys.path = arguments, path
    sys.path_importer_cache.clear()
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
