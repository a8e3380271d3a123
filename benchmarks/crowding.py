"""Measure throughput with more threads, callers or processes than cores, against that of the right count."""

import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright.runtime.threads import usable_cores
from zoo.suite import MODELS, build
from zoo.tables import Table


def main(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(MODELS)}.")] = "mobilenet_v2",
    seconds: Annotated[float, typer.Option(help="The length of one turn.")] = 0.5,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> Report:
    """Print the runs in a second of each arrangement, and their share of the right count's. It needs fork."""
    refuse_unknown([name], MODELS)
    (source, x) = build(name)
    cores = usable_cores()
    models = {threads: tw.load(source, threads=threads) for threads in {1, cores, 4 * cores}}
    for model in models.values():
        model(x)
    context = multiprocessing.get_context("fork")

    def rate(threads: int, start: float) -> float:
        models[threads](x)
        time.sleep(max(start - time.monotonic(), 0))
        runs = 0
        while time.monotonic() < start + seconds:
            models[threads](x)
            runs += 1
        return runs / (time.monotonic() - start)

    def throughput(processes: int, callers: int, threads: int) -> float:
        start = time.monotonic() + 0.25
        rates = context.SimpleQueue()

        def serve() -> None:
            with ThreadPoolExecutor(callers) as pool:
                rates.put(sum(pool.map(rate, [threads] * callers, [start] * callers)))

        children = [context.Process(target=serve) for _ in range(processes)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        if any(child.exitcode for child in children):
            raise SystemExit("A timed process failed.")
        return sum(rates.get() for _ in children)

    # Each arrangement of processes, callers and threads, and the one with the right count that it is set against.
    alone = (1, 1, cores)
    apart = (cores, 1, 1)
    bases = {alone: alone, (1, 1, 4 * cores): alone, apart: apart}
    bases |= {(1, 2 * cores, cores): apart, (2 * cores, 1, cores): apart}
    turns = [{each: throughput(*each) for each in bases} for _ in range(rounds)]
    rates = {each: statistics.median(turn[each] for turn in turns) for each in bases}
    rows = [[*map(str, each), f"{rates[each]:.0f}", f"{rates[each] / rates[base]:.0%}"] for each, base in bases.items()]
    yield f"{name}, cores: {cores}"
    yield Table(["Processes", "Callers in each", "Threads", "Runs a second", "Of the right count's"], rows, "crowding")


if __name__ == "__main__":
    run(main)
