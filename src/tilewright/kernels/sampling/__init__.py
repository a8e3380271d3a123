"""Kernels that read a tensor at positions from a table or from the data."""
