"""A run's folder: `run.json`, the lock, and the hparams and provenance recorded there.

One process writes a folder at a time. Readers take no lock, and never see a partial file.
"""
