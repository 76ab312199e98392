"""From calls of `run.log` to draft records: one for each step, evaluation and epoch.

A mean that spans a resume equals the unbroken one bit for bit.
"""
