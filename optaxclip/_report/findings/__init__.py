"""What is wrong with a run, since when, and which groups are to blame."""
