"""What is there only for the sake of XLA, or of older JAX."""
