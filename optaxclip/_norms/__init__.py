"""The compiled arithmetic: norms and rescaling, on any mesh."""
