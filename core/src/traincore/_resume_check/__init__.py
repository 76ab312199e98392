"""Checking a resume by its result: the steps that it runs again must come out as they did before.

An attempt records a small fingerprint 1, 2, 4, 8... steps after each checkpoint. One that is killed
has usually run past its last checkpoint, so the resume runs those steps again and compares. The
check never waits for a device, draws from no generator, and cannot fail a run.
"""
