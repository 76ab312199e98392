"""The curves of `traincore plot`: read in bounded memory, and drawn to a file or the terminal."""
