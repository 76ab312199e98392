"""Capturing and restoring the user's state and the random generators."""
