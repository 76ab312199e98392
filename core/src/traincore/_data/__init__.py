"""Iterating loaders so that a pass can be resumed at any batch.

It never changes the order of the data or a random draw, and touches only the loaders that its run
is given. `resumer.LoaderResumer` is the entry point.

- `passes` iterates one pass, and `skipping`, `replaying` and `stateful` are the ways to resume it.
- `contents` finds what a loader keeps from one pass to the next, and `states` reads and writes it.
- `tracker` saves that, and gives it back to the right loader after a resume.
"""
