"""A job that logs each number with every `reduce`, alone or as one of several ranks."""

import traincore

REDUCTIONS = ("mean", "sum", "last", "min", "max")


def log_every_way(run, value, weight=1):
    for how in REDUCTIONS:
        run.log({how: value}, weight, reduce=how)


def reducing(rank, folder, stops, batches=(3, 1, 4, 2)):
    """An attempt for each of `stops`. Rank 1's numbers are ten times rank 0's."""
    scale = 10**rank
    for stop in stops:
        with traincore.Run(folder, plugins=["checkpoint"], max_steps=stop) as run:
            log_every_way(run, scale)
            for _ in run.epochs(1):
                run.log({"before": scale}, reduce="sum")
                for value in run.train(batches, accumulate=2):
                    log_every_way(run, value * scale)
                if not run.stopping:
                    for value in run.evaluate([5, 7, 6][: 3 - rank]):
                        log_every_way(run, value * scale)
    return {name: value for name, value in run.metrics.items() if name.startswith(("val", "ep"))}
