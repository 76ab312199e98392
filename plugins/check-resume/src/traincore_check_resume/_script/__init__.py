"""What runs inside the user's script: it redirects each run, and records what the run does."""
