"""Logs learning rates, gradients, speed and memory, and watches for trouble."""

from traincore_monitor._plugin import Monitor

__all__ = ["Monitor"]
