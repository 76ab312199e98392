"""Shows progress bars, results and a closing summary."""

from traincore_console._sink import Console

__all__ = ["Console"]
