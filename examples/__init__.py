"""Example programs. Run one from the repository's root: `python -m examples.demo`."""
