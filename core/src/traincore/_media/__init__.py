"""The logged values that are not numbers: images, audio, histograms, text and tables.

Each copies its data when it is made, so the loop may go on changing the source. Bad input raises
at that point. Converting and encoding happen when a sink first asks, and never raise.
"""

from traincore._media.audio import Audio
from traincore._media.histogram import Histogram
from traincore._media.image import Image
from traincore._media.table import Table
from traincore._media.text import Text

__all__ = ["Audio", "Histogram", "Image", "Table", "Text"]
