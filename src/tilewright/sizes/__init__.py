"""Sizes that a model leaves open: their expressions, their classes, and the programs that compute them."""
