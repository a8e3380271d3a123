"""Layers that run whole in integers, though a file spells them in floats."""
