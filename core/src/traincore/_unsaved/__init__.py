"""What shapes training but is in no entry of the state: pending gradients, and left-out optimizers.

It watches a few steps after each save, so the steps in between cost nothing.
"""
