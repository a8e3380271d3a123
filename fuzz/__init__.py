"""Fuzzers of the readers. `make fuzz` runs them all."""
