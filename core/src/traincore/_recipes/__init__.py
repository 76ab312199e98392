"""Ready-made loops: `fit`, `evaluate`, `predict` and `measure_latency`, and `seed`.

They use only the public methods of `Run`, so a user's own loop can do all that they do.
"""

from traincore._recipes.evaluation import evaluate
from traincore._recipes.latency import Latency, measure_latency
from traincore._recipes.prediction import predict
from traincore._recipes.seeding import seed
from traincore._recipes.training import fit

__all__ = ["Latency", "evaluate", "fit", "measure_latency", "predict", "seed"]
