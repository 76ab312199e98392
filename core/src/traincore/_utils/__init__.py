"""Plumbing that knows nothing of runs: atomic files, warnings, secrets, retries, child processes.

Nothing here imports torch.
"""
