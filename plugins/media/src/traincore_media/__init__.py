"""The `media` plugin, which writes logged media as files in the run's folder."""

from traincore_media._sink import MediaFiles

__all__ = ["MediaFiles"]
