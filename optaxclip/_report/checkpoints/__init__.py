"""Checkpoints on disk: which there are, how to read one, and which to go on from."""
