"""Installing as users do, in new environments outside the checkout.

The tests have no network, so each environment borrows the third-party packages of this one.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.name for path in (ROOT / "plugins").iterdir())
LOCAL_PLUGINS = ["checkpoint", "console", "csv", "early-stopping", "monitor"]
SCRIPT = """
import sys, torch, traincore
assert traincore.__file__.startswith(sys.prefix)
model = torch.nn.Linear(1, 1)
with traincore.Run("run", state={"model": model}) as run:
    for epoch in run.epochs(int(sys.argv[1])):
        for x in run.train(torch.ones(3, 1)):
            (loss := model(x).square().sum()).backward()
            model.bias.data -= 0.1 * model.bias.grad
            run.log({"loss": loss})
print(run.resumed, run.step, *run.plugins)
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
        call(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    for member in (clone / "core", *(clone / "plugins").iterdir()):
        call(sys.executable, "-m", "hatchling", "build", "--directory", folder, cwd=member)
    return folder


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        self.python = folder / "env/bin/python"
        (borrowed := folder / "borrowed").mkdir()
        for item in Path(sysconfig.get_path("purelib")).iterdir():
            if not item.name.startswith(("traincore", "core_plugin", "_editable")):
                (borrowed / item.name).symlink_to(item)
        (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))

    def run(self, *arguments, **options):
        return call(self.python, *arguments, cwd=self.folder, **options)

    def install(self, *arguments):
        self.run("-m", "pip", "install", "--no-index", "--no-build-isolation", *arguments)

    def plugins(self):
        listed = call(self.python.with_name("traincore"), "list-plugins", "--json")
        return [plugin["name"] for plugin in json.loads(listed)]

    def train(self, epochs):
        return self.run("-c", SCRIPT, str(epochs)).split()

    def has_logs_and_checkpoints(self):
        rows = (self.folder / "run/metrics.csv").read_text().splitlines()
        return len(rows) == 5 and any(self.folder.glob("run/checkpoints/*/model.safetensors"))


def test_by_name_from_dist_and_then_with_fewer_plugins(dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install("--find-links", dist, "core-plugin-csv", "core-plugin-checkpoint")
    assert environment.train(1) == ["False", "3", "csv", "checkpoint"]
    assert environment.has_logs_and_checkpoints()
    environment.run("-m", "pip", "uninstall", "--yes", "core-plugin-csv")
    assert environment.train(2) == ["True", "6", "checkpoint"]
    environment.run("-m", "pip", "uninstall", "--yes", "core-plugin-checkpoint")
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
    environment.install("--find-links", dist, f"core-plugin-{name}")
    assert environment.plugins() == [name]
    checked = environment.run("-m", "traincore", "list-plugins", "--check")
    assert "1 of 1 plugins load" in checked


def test_each_member_has_a_typed_wheel_and_an_sdist_and_no_file_is_in_two(dist):
    wheels = [zipfile.ZipFile(wheel).namelist() for wheel in dist.glob("*.whl")]
    assert len(wheels) == len(list(dist.glob("*.tar.gz"))) == len(PLUGINS) + 1
    assert all(any(name.endswith("/py.typed") for name in names) for names in wheels)
    assert max(Counter(name for names in wheels for name in names).values()) == 1
