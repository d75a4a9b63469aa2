"""What surrounds the clipper in a training step."""
