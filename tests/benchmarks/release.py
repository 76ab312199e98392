"""This tree beside the latest release, on the work that the release's own benchmarks measure.

Each side is a process that runs these cases with its own traincore. They take turns on every case,
and a ratio is the median of the turns' ratios, so the machine's drift cancels.
"""

import gc
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import traincore
from benchmarks import ranks, saving, scale, steps
from benchmarks.harness import quiet, scratch, seconds
from support.ranks import results, run_ranks

RELEASE = os.environ.get("RELEASE", "b32bb28")
TURNS = 9
FIRST_RUN = """
import sys, time, torch
start = time.perf_counter()
import traincore
with traincore.Run(sys.argv[1], state={"model": torch.nn.Linear(9, 9)}) as run:
    for step in run.train(range(3)):
        run.log({"loss": step})
print(time.perf_counter() - start)
"""

model_of = cache(saving.model_of)


def logging(folder):
    return {
        "five scalars a step, µs": steps.per_step(steps.ours, 20_000)(folder / "five"),
        "an empty step, µs": steps.per_step(steps.ours_empty, 300_000)(folder / "empty"),
    }


def growth(folder):
    def resume():
        scale.log_steps(folder / "steps", 2)

    return {
        "20,000 steps with four plugins, ms": 1e3 * seconds(resume),
        "resuming and closing after them, ms": 1e3 * seconds(resume),
        "100 names, ms": 1e3 * scale.names(folder / "names", 100),
    }


def small_saves(folder):
    return {"100 checkpoints, all kept, ms": 1e3 * scale.checkpoints(folder, 100)}


def first_run(folder):
    taken = subprocess.check_output([sys.executable, "-c", FIRST_RUN, folder])
    return {"importing, and a run of three steps, ms": 1e3 * float(taken)}


def checkpoints(title, count, size, folder):
    def resume():
        with saving.run_of(folder, model):
            pass

    with saving.run_of(folder, model := model_of(count, size)) as run:
        next(batches := run.train(range(3)))
        for _ in range(2):  # the first save also allocates
            run.request_checkpoint()
            wait = seconds(next, batches)
            total = wait + seconds(run.checkpoints)
        run.request_stop(save=False)
        list(batches)
    resume()  # which brings the files into the page cache
    figures = {"training's wait": wait, "on disk": total, "restored": seconds(resume)}
    return {f"{title}: {name}, ms": 1e3 * value for name, value in figures.items()}


def on_ranks(size, folder):
    _, cpu, wait = results(run_ranks(size, ranks.measure, folder))[0]
    return {
        f"{size} rank(s): rank 0's CPU a step, µs": cpu,
        f"{size} rank(s): wait for a checkpoint, ms": wait,
    }


CASES = {
    "logging": logging,
    "growth": growth,
    "small saves": small_saves,
    "first run": first_run,
    "large": partial(checkpoints, "512 MiB", 32, 1 << 22),
    "many": partial(checkpoints, "10,000 tensors", 10_000, 256),
    **{f"{size} ranks": partial(on_ranks, size) for size in (1, 2, 4)},
}


def serve():
    """Run each case that standard input names, and answer with its figures."""
    # Small files stay until the end, because ext4 is slow to make files just after a deletion.
    with scratch() as folder:
        for number, line in enumerate(sys.stdin):
            gc.collect()
            with quiet():
                figures = CASES[line.strip()](folder / str(number))
            for file in folder.glob(f"{number}/checkpoints/*/model.safetensors"):
                if file.stat().st_size > 1 << 20:
                    os.truncate(file, 0)
            os.sync()
            print(json.dumps([traincore.__file__, figures]), flush=True)


@contextmanager
def side(tree):
    """Gives a function that runs a case with the packages of this source tree."""
    paths = [tree / "core/src", *tree.glob("plugins/*/src"), Path(__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    command, pipe = [sys.executable, "-m", __spec__.name], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as server:

        def run(case):
            print(case, file=server.stdin, flush=True)
            source, figures = json.loads(server.stdout.readline())
            assert Path(source).is_relative_to(paths[0]), source
            return figures

        yield run


def compare(case, theirs, ours):
    turns = []
    for turn in range(TURNS + 1):
        figures = {run: run(case) for run in ((theirs, ours) if turn % 2 else (ours, theirs))}
        turns.append((figures[theirs], figures[ours]))
    for name in turns[0][0]:
        pairs = [(old[name], new[name]) for old, new in turns[1:]]  # less the warm-up
        old, new = map(statistics.median, zip(*pairs, strict=True))
        low, ratio, high = statistics.quantiles(new / old for old, new in pairs)
        spread = f"{low:.2f} to {high:.2f}"
        print(f"| {name} | {old:.4g} | {new:.4g} | {ratio:.2f} | {spread} |", flush=True)


def main():
    archive = subprocess.check_output(["git", "archive", RELEASE, "core", "plugins"])
    print(f"\n| | {RELEASE} | this tree | ratio | middle half |\n|---|--:|--:|--:|--:|")
    with scratch() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as sources:
        sources.extractall(folder, filter="data")
        with side(folder) as theirs, side(Path.cwd()) as ours:
            for case in CASES:
                compare(case, theirs, ours)


if __name__ == "__main__":
    serve()
