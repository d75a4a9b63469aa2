"""One file for each way to clip."""
