"""The training loop: its position, what it logs, and its boundaries."""
