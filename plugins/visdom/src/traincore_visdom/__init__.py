"""The `visdom` plugin, which draws a run's curves and media on a Visdom server."""

from traincore_visdom._sink import Visdom

__all__ = ["Visdom"]
