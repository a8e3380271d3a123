"""Compiles a graph of ops into plans: passes, fusion, shape inference and lowering."""
