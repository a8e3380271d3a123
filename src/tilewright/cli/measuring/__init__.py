"""Timing Tilewright against its peers, and judging their outputs."""
