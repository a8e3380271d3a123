"""The numbers at which checks tend to be missing."""

INTEGERS = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, 33, 65, 1000, 70_000, 2**24, 2**31 - 1, 2**31, -(2**31), 2**40]
INTEGERS += [2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 2.0, 1e-30, 1e4, 1e9, 1e30, float("inf"), float("-inf"), float("nan")]
