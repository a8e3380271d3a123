"""A kernel that does nothing but multiply and add, to measure the CPU's peak."""

from tilewright.jit import FLOAT32, Builder, KernelTarget


def chains(target: KernelTarget) -> int:
    """The number of independent sums. 12 fill two pipes with a latency of five cycles, and 24 fill four."""
    return target.registers * 3 // 4


def peak(k: Builder) -> None:
    """Do `rounds` * `chains` vector multiply-adds on the task's own part of `x`."""
    x = k.tensor("x", FLOAT32, 3)[k.task]
    rounds = k.size("rounds")
    sums = [k.variable(x.vector(chain, 0)) for chain in range(chains(k.target))]
    factor = x.vector(0, 0)
    with k.loop(rounds):
        for total in sums:
            total.value = k.fma(factor, factor, total.value)
    for chain, total in enumerate(sums):
        x.store(chain, 0, value=total.value)
