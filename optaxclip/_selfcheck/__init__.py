"""The self-check: each method against its formula, and the speed table."""
