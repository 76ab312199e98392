"""The `wandb` plugin of traincore: a run's history in Weights & Biases."""

from traincore_wandb._sink import Wandb

__all__ = ["Wandb"]
