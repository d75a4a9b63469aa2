"""Seeing what a grouping will do, and what the clippers did."""
