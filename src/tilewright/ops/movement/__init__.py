"""Ops that move, pick or reshape elements, and compute nothing."""
