"""Convolution: a problem's geometry, one file for each algorithm, and the selector."""
