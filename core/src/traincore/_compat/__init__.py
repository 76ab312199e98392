"""All of the core that relies on private names of torch, torchmetrics and pluggy.

Each reliance has a test in `tests/core/compat` that fails when the library changes.
"""
