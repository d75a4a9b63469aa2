"""The research behind the manual's figures. Run one from the root: `python -m studies.study`."""
