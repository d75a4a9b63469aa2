"""Which leaves are clipped together, and to what limit. Plain Python, run while tracing."""
