"""Time the sparse transpose against SciPy, torch and Paddle, and its gradient and its files too."""

import importlib
import importlib.util
import itertools
import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import typer

from benchmarks.report import Report, run
from tilewright import sparse
from tilewright.cli.terminal import warn
from zoo.sparse_tensors import arrays, cube, matrix, peak_memory
from zoo.tables import Table

PATTERNS = ("uniform", "power-law", "banded")
PERMUTATIONS = list(itertools.permutations(range(3)))[1:]
RIVALS = ("scipy", "torch")
"""The peers that a ratio is taken against. Paddle's COO result is not sorted, so its time is only reported."""


class Peer(NamedTuple):
    run: Callable[[], Any]
    is_sorted: bool = True


class Row(NamedTuple):
    case: str
    entries: int
    seconds: dict[str, float]
    memory: float

    @property
    def ratio(self) -> float:
        return (
            min((self.seconds[name] for name in RIVALS if name in self.seconds), default=np.nan) / self.seconds["ours"]
        )


def peer(name: str, x: Any, perm: tuple[int, ...]) -> Peer | None:
    if name == "paddle":
        paddle = importlib.import_module("paddle")
        tensor = x.to_paddle()
        return Peer(lambda: paddle.sparse.transpose(tensor, list(perm)), is_sorted=isinstance(x, sparse.CsrTensor))
    if isinstance(x, sparse.CsrTensor):
        array = x.to_scipy()
        return Peer(lambda: array.T.tocsr()) if name == "scipy" else None
    if name == "torch":
        tensor = x.to_torch()
        # permute can leave the flag set on unsorted entries, and coalesce would then skip the sort.
        return Peer(lambda: tensor.permute(perm)._coalesced_(False).coalesce())
    array = x.to_scipy()

    def sort_with_scipy() -> scipy.sparse.coo_array:
        result = array.transpose(perm)
        result.sum_duplicates()
        return result

    return Peer(sort_with_scipy)


def measure(case: str, x: Any, perm: tuple[int, ...], names: list[str], threads: int, seconds: float) -> Row:
    """Take turns, until each engine has run for `seconds` or 30 times. Each peer's first result is checked."""
    warn(f"Timing {case}, {x.nnz:,} entries")
    engines = {"ours": Peer(lambda: sparse.transpose(x, perm, threads=threads))}
    engines |= {name: engine for name in names if (engine := peer(name, x, perm))}
    expected = engines["ours"].run()
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn, (name, engine) in itertools.product(range(30), engines.items()):
        if sum(times[name]) > seconds and (name != "ours" or turn >= 3):
            continue
        started = time.perf_counter()
        result = engine.run()
        times[name].append(time.perf_counter() - started)
        if turn == 0:
            found = sparse.convert(result)
            found = found if engine.is_sorted else sparse.transpose(found, range(x.ndim))
            if not all(np.array_equal(*pair) for pair in zip(arrays(found), arrays(expected))):
                raise SystemExit(f"{case}: the result of {name} differs from ours.")
            del found
        del result
    medians = {name: statistics.median(values) for name, values in times.items()}
    return Row(case, x.nnz, medians, peak_memory(engines["ours"].run))


def cases(kind: str, millions: list[float], only: list[str]) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
    for entries in (int(size * 1e6) for size in millions):
        if kind == "csr":
            yield from ((name, matrix(name, entries), (1, 0)) for name in PATTERNS if not only or name in only)
        else:
            x = cube(entries)
            named = {",".join(map(str, perm)): perm for perm in PERMUTATIONS}
            yield from ((name, x, perm) for name, perm in named.items() if not only or name in only)


def table(kind: str, rows: list[Row]) -> Table:
    names = list(rows[0].seconds)
    lines = [
        [row.case, f"{row.entries / 1e6:g}", *(f"{row.seconds[name] * 1e3:.1f}" for name in names)]
        + [f"{row.ratio:.2f}", f"{row.memory:.2f}"]
        for row in rows
    ]
    mean = np.exp(np.mean(np.log([row.ratio for row in rows])))
    lines.append(["geometric mean", "", *[""] * len(names), f"{mean:.2f}", ""])
    return Table([kind.upper(), "Million entries", *(f"{name} (ms)" for name in names), "Ratio", "Memory"], lines, kind)


def ratio_row(case: str, entries: int, ours: Callable[[], Any], theirs: Callable[[], Any], seconds: float) -> list[str]:
    """Alternate two calls, and give their median times and the median ratio of a pair."""
    ours()
    pairs: list[list[float]] = []
    while len(pairs) < 5 or sum(map(sum, pairs)) < seconds:
        pairs.append([timeit.timeit(call, number=1) for call in (ours, theirs)])
    ratio = statistics.median(other / own for own, other in pairs)
    return [case, f"{entries:,}", *(f"{statistics.median(each) * 1e3:.3f}" for each in zip(*pairs)), f"{ratio:.2f}"]


def gradient_rows(entries: int, threads: int, seconds: float) -> Iterator[list[str]]:
    """The forward and backward pass of torch's tensors, for an upstream gradient with the result's pattern."""
    torch = importlib.import_module("torch")
    uniform = matrix("uniform", entries).coalesce()
    for case, ours, perm, transpose in (
        ("COO matrix", uniform.to_coo(), (1, 0), lambda x: x.t().coalesce()),
        ("COO cube", cube(entries), (2, 0, 1), lambda x: x.permute(2, 0, 1).coalesce()),
        ("CSR matrix", uniform, (1, 0), lambda x: x.t().to_sparse_csr()),
    ):
        x = ours.to_torch().requires_grad_()
        dy = transpose(x.detach())
        steps = [
            lambda forward=forward, x=x, dy=dy: torch.autograd.grad(forward(x), x, dy)[0]
            for forward in (partial(sparse.transpose, perm=perm, threads=threads), transpose)
        ]
        found, expected = (sparse.convert(step()).coalesce() for step in steps)
        if not all(np.array_equal(*pair) for pair in zip(arrays(found), arrays(expected))):
            raise SystemExit(f"{case}: torch's gradient differs from ours.")
        yield ratio_row(case, ours.nnz, *steps, seconds)


def file_rows(entries: int, threads: int, seconds: float) -> Iterator[list[str]]:
    """Matrix Market with float64 values. SciPy takes the same number of threads, whoever calls it."""
    importlib.import_module("scipy.io._fast_matrix_market").PARALLELISM = threads
    x = matrix("uniform", entries).to_coo()
    x = x.with_values(np.random.default_rng(0).random(x.nnz)).to_scipy()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/x.mtx"
        yield ratio_row("write", x.nnz, partial(sparse.write, path, x), partial(scipy.io.mmwrite, path, x), seconds)
        if (sparse.read(path).to_scipy() != x).nnz:
            raise SystemExit("The file reads back as another matrix.")
        read = partial(scipy.io.mmread, path, spmatrix=False)
        yield ratio_row("read", x.nnz, partial(sparse.read, path), read, seconds)


OTHER_KINDS = {"gradient": ("torch", gradient_rows), "files": ("scipy", file_rows)}


def main(
    kinds: Annotated[list[str] | None, typer.Argument(help="csr, coo, gradient or files.  [default: csr coo]")] = None,
    millions: Annotated[list[float] | None, typer.Option(help="Entries; repeat it.  [default: 1, 10 and 40]")] = None,
    case: Annotated[list[str] | None, typer.Option(help="Only this pattern or permutation; repeat it.")] = None,
    peers: Annotated[str, typer.Option(help="The peers to time, if they are installed.")] = "scipy,torch,paddle",
    threads: Annotated[int, typer.Option(min=1)] = 2,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each engine for each row.")] = 0.5,
) -> Report:
    """Print the tables. The exit status is 1 if a peer's result differs from ours."""
    if set(kinds or []) - {"csr", "coo", *OTHER_KINDS} or set(peers.split(",")) - {*RIVALS, "paddle"}:
        raise typer.BadParameter("the kinds are csr, coo, gradient and files, and the peers scipy, torch and paddle.")
    warnings.simplefilter("ignore")
    modules = {name: importlib.import_module(name) for name in peers.split(",") if importlib.util.find_spec(name)}
    if "torch" in modules:
        modules["torch"].set_num_threads(threads)
    versions = ", ".join(f"{name} {module.__version__}" for name, module in modules.items())
    yield f"Threads: {threads}, {versions}"
    for kind in kinds or ["csr", "coo"]:
        if kind in OTHER_KINDS:
            name, rows_of = OTHER_KINDS[kind]
            lines = [line for size in millions or [0.01, 1] for line in rows_of(int(size * 1e6), threads, seconds)]
            yield Table([kind.capitalize(), "Entries", "ours (ms)", f"{name} (ms)", "Ratio"], lines)
            continue
        chosen = cases(kind, millions or [1, 10, 40], case or [])
        if rows := [measure(name, x, perm, list(modules), threads, seconds) for name, x, perm in chosen]:
            yield table(kind, rows)


if __name__ == "__main__":
    run(main)
