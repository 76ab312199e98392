"""Lightning's `Trainer` on traincore: `fit` resumes exactly, and `self.log` goes to the history."""

from traincore_lightning._trainer import Trainer

__all__ = ["Trainer"]
