"""Keeping the ranks of one run in step, over a gloo group of traincore's own.

All ranks save and stop at the same boundary, and their records become one history on rank 0. A
rank that fails or runs other loops ends the others with an error, and never leaves them hanging.
"""
