"""The benchmarks behind docs/measurements.md. Each is a module that `make bench NAME=...` runs."""
