"""A kernel that does nothing but read, to measure the memory's bandwidth."""

from tilewright.jit import FLOAT32, Builder

SUMS = 8
"""The number of independent sums, so that no load waits for an addition."""


def stream(k: Builder) -> None:
    """Add up the task's own part of `x`, [row, `SUMS`, lane], into its first row."""
    x = k.tensor("x", FLOAT32, 4)[k.task]
    sums = [k.variable(x.vector(0, number, 0)) for number in range(SUMS)]
    with k.loop(x.shape[0]) as row:
        for number, total in enumerate(sums):
            total.value = total.value + x.vector(row, number, 0)
    for number, total in enumerate(sums):
        x.store(0, number, 0, value=total.value)
