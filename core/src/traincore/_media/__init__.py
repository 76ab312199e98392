"""The logged values that are not numbers.

Each is captured when it is made, so the loop may go on changing its source. Converting and
encoding wait until a sink asks, and never raise: a sink could do nothing about it.
"""

from traincore._media.audio import Audio
from traincore._media.histogram import Histogram
from traincore._media.image import Image
from traincore._media.table import Table
from traincore._media.text import Text

__all__ = ["Audio", "Histogram", "Image", "Table", "Text"]
