import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "docs/examples/kill_and_resume.py"


def test_the_demo_learns_and_keeps_the_promise(tmp_path):
    done = subprocess.run([sys.executable, DEMO], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Weights: the same, bit for bit" in done.stdout
    assert "the same 705 rows" in done.stdout
    assert re.search(r"Resuming .* at step \d+.*\n  from .*step-\d+", done.stderr)
    assert float(re.findall(r"accuracy: ([\d.]+)%", done.stdout)[-1]) > 95
    assert "runs/digits/metrics.csv" in done.stdout.splitlines()[-1]
