"""The parts of `plot.history`. They draw on axes that they are given, and import no Matplotlib."""
