"""`make gpu`: runs the CUDA tests and benchmarks, with nothing to install or download.

A machine with a GPU often has a Python with its own build of torch, and no network. So if traincore
is not installed, this runs it from the source tree.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
MEMBERS = ("core", "plugins/checkpoint", "plugins/csv", "plugins/monitor")
TEST_PACKAGES = ("pytest", "pytest-timeout", "hypothesis", "pillow", "torchmetrics")
SECONDS_FOR_TESTS, SECONDS_FOR_BENCHMARKS = 420, 150


def version_of(name):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def missing_among(requirements):
    from packaging.requirements import Requirement

    def is_met(wanted):
        version = version_of(wanted.name)
        return version is not None and wanted.specifier.contains(version, prereleases=True)

    others = (each for each in map(Requirement, requirements) if each.name != "traincore")
    return sorted({str(each) for each in others if not is_met(each)})


def declare(project, site):
    """Write the metadata by which a plugin is found."""
    name, version = project["name"], project["version"]
    (folder := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in project.get("entry-points", {}).items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


def import_paths(site):
    files = (ROOT / member / "pyproject.toml" for member in MEMBERS)
    projects = [tomllib.loads(file.read_text())["project"] for file in files]
    needs = [*TEST_PACKAGES, *(each for project in projects for each in project["dependencies"])]
    if missing := missing_among(needs):
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, and try again.")
    for project in projects:
        if version_of(project["name"]) is None:
            declare(project, site)
    return [site, ROOT / "tests", *(ROOT / member / "src" for member in MEMBERS)]


def test_files():
    """Collecting all tests would need every plugin's libraries."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [it for it in files if any(w in it.read_text() for w in ("mark.gpu", "on_each_device"))]


def run_python(arguments, seconds):
    """Returns how it went."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT) as process:
        with suppress(subprocess.TimeoutExpired):
            return "FAILED" if process.wait(seconds) else "passed"
        process.send_signal(signal.SIGINT)  # so that pytest ends its children, and reports
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
    return f"CUT OFF after {seconds} s"


def describe_gpus():
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch, so nothing was run. Set GPU_PYTHON to another.")
    if not torch.cuda.is_available():
        why = "finds none" if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(f"There is no GPU: torch {torch.__version__} {why}. Nothing was run.")
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"{', '.join(names)}, with torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse with what runs on the CPU")
    on_cpu = parser.parse_args().cpu
    machine = "the CPU, which proves nothing of CUDA" if on_cpu else describe_gpus()
    print(f"Running on {machine}.", flush=True)
    choice = ["-m", "not gpu", "-k", "cpu"] if on_cpu else ["-m", "gpu"]
    tests = ["-m", "pytest", "--durations=5", "--timeout=240", *choice, *test_files()]
    timings = ["-c", f"from benchmarks import cuda; cuda.{'rehearse' if on_cpu else 'main'}()"]
    with tempfile.TemporaryDirectory() as site:
        paths = [*import_paths(Path(site)), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        tested = run_python(tests, SECONDS_FOR_TESTS)
        timed = run_python(timings, SECONDS_FOR_BENCHMARKS)
    print(f"\nOn {machine}: tests {tested}, benchmarks {timed}.")
    sys.exit(not tested == timed == "passed")


if __name__ == "__main__":
    main()
