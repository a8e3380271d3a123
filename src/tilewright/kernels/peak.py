"""A kernel that does nothing but multiply and add, to measure the CPU's peak."""

from tilewright.jit import FLOAT32, Builder

CHAINS = 12
"""Independent sums: more than two units with a latency of five cycles need, and few enough for 16 registers."""


def peak(k: Builder) -> None:
    """Do `rounds` * `CHAINS` vector multiply-adds on the task's own part of `x`."""
    x, rounds = k.tensor("x", FLOAT32, 3)[k.task], k.size("rounds")
    sums = [k.variable(x.vector(chain, 0)) for chain in range(CHAINS)]
    factor = x.vector(0, 0)
    with k.loop(rounds):
        for total in sums:
            total.value = k.fma(total.value, factor, factor)
    for chain, total in enumerate(sums):
        x.store(chain, 0, value=total.value)
