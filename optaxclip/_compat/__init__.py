"""What is there only for the sake of XLA, of older JAX, or of what earlier releases stored."""
