"""Checks, dtypes, paths and patterns, which know nothing of clipping."""
