"""`Run`, and setting up and shutting down one attempt, which is one start of the script.

`attempt` is the one place that wires the other packages together. Whatever can be refused is
refused before anything on disk changes.
"""
