"""Steering a run from another process: saving, stopping, reporting, rewinding and forking.

All of it goes through the run's folder. A live run is asked through its inbox, and a folder with
no live run is changed under its lock. A kill at any point loses nothing.
"""
