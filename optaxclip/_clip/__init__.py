"""The measured gradients, and the one driver behind every norm clipper."""
