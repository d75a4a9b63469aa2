"""Saved states: their kinds, their types when a checkpoint has none, and older formats."""
