"""The core's side of checkpoints: choosing one, restoring it, and handing snapshots to the store.

Data goes one way: the loop's state, then a snapshot, then the store. Only the store writes files.
"""
