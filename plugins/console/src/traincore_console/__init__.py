"""The `console` plugin: a run's progress and results, and the commands `runs` and `plot`."""

from traincore_console._sink import Console

__all__ = ["Console"]
