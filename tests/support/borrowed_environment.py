"""A new environment that sees this one's packages, so that pip can install into it offline."""

import os
import shlex
import site
import subprocess
import sysconfig
import venv

_OFFLINE = "--no-index --no-build-isolation --no-deps --no-cache-dir --disable-pip-version-check"


class BorrowedEnvironment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self._bin = folder / "bin"
        packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (folder / packages / "borrowed.pth").write_text("".join(lines))
        python = shlex.quote(str(self._bin / "python"))
        scripts = {name: f'{name} "$@"' for name in ("traincore", "pytest", "mypy", "ruff")}
        for name, command in (scripts | {"pip": f'pip "$@" {_OFFLINE}'}).items():
            (self._bin / name).write_text(f"#!/bin/sh\nexec {python} -m {command}\n")
            (self._bin / name).chmod(0o755)

    def run(self, script, cwd):
        """Run shell commands, as if the environment were active. Returns their output."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        variables["PATH"] = f"{self._bin}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-euc", script],
            cwd=cwd,
            env=variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout
