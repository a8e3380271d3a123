"""Convolution that skips zero weights: the algorithm, its lists of weights, and when it is chosen."""
