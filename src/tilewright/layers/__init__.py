"""Convolutions on NumPy arrays. Each is a graph of a few ops, so it runs exactly as it would inside a model."""
