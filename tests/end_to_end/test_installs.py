"""Installing as users do, in new environments outside the checkout.

The tests have no network, so each environment borrows the third-party packages of this one.
"""

import json
import shutil
import subprocess
import zipfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest
from hatchling.build import build_sdist, build_wheel

from support.borrowed_environment import OFFLINE, BorrowedEnvironment

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.name for path in (ROOT / "plugins").iterdir())
LOCAL_PLUGINS = [
    "check-resume",
    "checkpoint",
    "console",
    "csv",
    "early-stopping",
    "media",
    "monitor",
]
SCRIPT = """
import os, sys, torch, traincore
assert traincore.__file__.startswith(os.path.abspath("env/lib"))
model = torch.nn.Linear(1, 1)
with traincore.Run("run", state={"model": model}) as run:
    for epoch in run.epochs(int(sys.argv[1])):
        for x in run.train(torch.ones(3, 1)):
            (loss := model(x).square().sum()).backward()
            model.bias.data -= 0.1 * model.bias.grad
            run.log({"loss": loss})
with open("result", "w") as result:
    print(run.resumed, run.step, *run.plugins, file=result)
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    leftovers = shutil.ignore_patterns("__pycache__")
    for name in ("core", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
    shutil.copy(ROOT / "pyproject.toml", folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *arguments], check=True)
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    for member in (clone / "core", *(clone / "plugins").iterdir()):
        with chdir(member):
            build_sdist(str(folder))
            build_wheel(str(folder))
    return folder


class Environment(BorrowedEnvironment):
    def __init__(self, folder):
        super().__init__(folder / "env", with_traincore=False)
        self.folder = folder
        (folder / "training.py").write_text(SCRIPT)

    def install(self, arguments):
        quick = "--no-compile --no-warn-conflicts"
        self.run(f"python -m pip install {OFFLINE} {quick} {arguments}", self.folder)

    def uninstall(self, name):
        self.run(f"python -m pip uninstall --yes {name}", self.folder)

    def plugins(self):
        listed = self.run("env/bin/traincore list-plugins --json", self.folder)
        return [plugin["name"] for plugin in json.loads(listed)]

    def train(self, epochs):
        """Whether it resumed, its last step, and its plugins."""
        self.run_module(f"training {epochs}", self.folder)
        return (self.folder / "result").read_text().split()

    def has_logs_and_checkpoints(self):
        rows = (self.folder / "run/metrics.csv").read_text().splitlines()
        return len(rows) == 5 and any(self.folder.glob("run/checkpoints/*/model.safetensors"))


def test_by_name_from_dist_and_then_with_fewer_plugins(dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"--find-links {dist} core-plugin-csv core-plugin-checkpoint")
    assert environment.train(1) == ["False", "3", "csv", "checkpoint"]
    assert environment.has_logs_and_checkpoints()
    environment.uninstall("core-plugin-csv")
    assert environment.train(2) == ["True", "6", "checkpoint"]
    environment.uninstall("core-plugin-checkpoint")
    assert environment.train(1) == ["False", "3"]


@pytest.mark.parametrize("source", ["{}", "git+file://{}"])
def test_from_a_checkout_and_from_git(source, clone, tmp_path):
    environment = Environment(tmp_path)
    environment.install(source.format(clone))
    assert environment.plugins() == LOCAL_PLUGINS
    assert environment.train(1) == ["False", "3", "console", "csv", "checkpoint"]
    assert environment.has_logs_and_checkpoints()


@pytest.mark.parametrize("name", ["slack", "tensorboard", "visdom", "wandb"])
def test_a_dashboard_installs_alone(name, dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"--find-links {dist} core-plugin-{name}")
    assert environment.plugins() == [name]
    checked = environment.run("python -m traincore list-plugins --check", tmp_path)
    assert "1 of 1 plugins load" in checked


def test_each_member_has_a_typed_wheel_and_an_sdist_and_no_file_is_in_two(dist):
    wheels = [zipfile.ZipFile(wheel).namelist() for wheel in dist.glob("*.whl")]
    assert len(wheels) == len(list(dist.glob("*.tar.gz"))) == len(PLUGINS) + 1
    assert all(any(name.endswith("/py.typed") for name in names) for names in wheels)
    assert max(Counter(name for names in wheels for name in names).values()) == 1
