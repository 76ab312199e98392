"""Tools for testing a plugin. They need no test runner, and import torch only to train."""

from traincore.testing._builders import make_event, make_info, make_record
from traincore.testing._contract import PluginContract
from traincore.testing._recording import RecordingSink, curve
from traincore.testing._training import Trained, train

__all__ = [
    "PluginContract",
    "RecordingSink",
    "Trained",
    "curve",
    "make_event",
    "make_info",
    "make_record",
    "train",
]
