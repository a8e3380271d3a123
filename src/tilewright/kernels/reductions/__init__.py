"""Kernels that make few values of many: sums, statistics, pools and rankings."""
