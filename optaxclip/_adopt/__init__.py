"""Bringing a config or a checkpoint over from elsewhere, or from an earlier release."""
