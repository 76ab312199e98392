"""Stops the run when a metric no longer improves."""

from traincore_early_stopping._plugin import EarlyStopping

__all__ = ["EarlyStopping"]
