"""Logged numbers: taking them as of the call, and averaging and comparing them.

Taking a value never waits for its device.
"""
