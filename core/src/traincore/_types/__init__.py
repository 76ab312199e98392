"""The public plain values and errors, and the run's position.

Nothing here does I/O or imports torch, so every other package and any sink can use it.
"""
