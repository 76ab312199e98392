"""What `traincore runs` and `traincore plot` share: reading, choosing and grouping runs."""
