"""The `csv` plugin, which writes the run's history to metrics.csv."""

from traincore_csv._sink import Csv

__all__ = ["Csv"]
