"""The promise, shown: run digits.py, then kill a second run of it in mid-epoch, and compare."""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import traincore

COMMAND = [sys.executable, str(Path(__file__).with_name("digits.py"))]
KILL_AFTER = "step-00000200"  # an epoch has 45 steps


def train(folder: Path, title: str) -> None:
    print(f"\n== {title}", flush=True)
    subprocess.run([*COMMAND, folder], check=True)


def newest_checkpoint(folder: Path) -> str:
    return max((path.name for path in folder.glob("checkpoints/step-*")), default="")


def train_until_killed(folder: Path) -> None:
    print("\n== The same run in another folder, to be killed", flush=True)
    with subprocess.Popen([*COMMAND, folder]) as process:
        while process.poll() is None and newest_checkpoint(folder) < KILL_AFTER:
            time.sleep(0.002)
        process.kill()
    if traincore.read_run(folder).status != "killed":
        sys.exit("The run ended before it could be killed.")
    print("\n== Killed with SIGKILL")


def rows(folder: Path) -> list[dict[str, str]]:
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return [row | {"time": ""} for row in csv.DictReader(file)]


first = Path("runs/digits")
train(first, "A run from start to end")
with tempfile.TemporaryDirectory() as scratch:
    second = Path(scratch, "digits")
    train_until_killed(second)
    train(second, "The same command again")
    ours, theirs = traincore.load(first), traincore.load(second)
    weights = zip(ours.state["model"].values(), theirs.state["model"].values(), strict=True)
    same_weights = all(torch.equal(*pair) for pair in weights)
    same_rows = rows(first) == rows(second)

print("\n== The killed run beside the first")
print(f"Weights: {'the same, bit for bit' if same_weights else 'DIFFERENT'}")
print(
    f"metrics.csv: {f'the same {len(rows(first))} rows, times aside' if same_rows else 'DIFFERENT'}"
)
print(f"Held-out accuracy: {ours.metrics['val/accuracy']:.1%}")
print(f"The logs are in {first / 'metrics.csv'}, and the checkpoints in {first / 'checkpoints'}.")
sys.exit(0 if same_weights and same_rows else 1)
