"""Ready-made loops: `fit`, `evaluate`, `predict` and `measure_latency`, and `seed`.

They drive a `Run` through its public methods, as a user's own loop does.
"""

from traincore._recipes.evaluation import evaluate
from traincore._recipes.latency import Latency, measure_latency
from traincore._recipes.prediction import predict
from traincore._recipes.seeding import seed
from traincore._recipes.training import fit

__all__ = ["Latency", "evaluate", "fit", "measure_latency", "predict", "seed"]
