"""The `monitor` plugin: learning rates, gradients, speed and memory, and stalls and NaN."""

from traincore_monitor._plugin import Monitor

__all__ = ["Monitor"]
