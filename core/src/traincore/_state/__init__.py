"""Capturing and restoring the user's state and the random generators.

`registry.StateRegistry` is the way in. An entry's contents are its `state_dict`. What that leaves
out is stored beside the contents: parameter names, changed attributes and flags, and the states of
metrics. After a restore the state is read back, and whatever differs is named in one warning.
"""
