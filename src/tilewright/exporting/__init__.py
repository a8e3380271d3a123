"""Writes a compiled model as a C library: a header, an object file and a file of weights."""
