"""Time each public function on small and large inputs, against the faster of torch and SciPy."""

import os
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import scipy.fft
import scipy.io
import scipy.signal
import scipy.sparse
import torch
import typer
from torch.nn import functional

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright import sparse
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from zoo.sparse_tensors import cube, matrix
from zoo.tables import Table

OURS = "Tilewright"
Shape = tuple[int, ...]
Calls = dict[str, Callable[[], Any]]
"""One task as each engine does it, by the engine's name."""
Case = Callable[[], Calls]


def normal(shape: Shape, dtype: str = "float32") -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def in_torch(name: str, *arrays: np.ndarray, **options: Any) -> Callable[[], Any]:
    """A call of one of torch's functions, whose name may have {} for the number of spatial axes."""
    function = getattr(functional, name.format(arrays[0].ndim - 2))
    return partial(function, *map(torch.from_numpy, arrays), **options)


def layer(
    shape: Shape, weight_shape: Shape, *, is_packed: bool = False, dtype: str = "float32", **options: Any
) -> Calls:
    """`tw.conv`, or `tw.Conv` if the layer `is_packed`."""
    x = normal(shape, dtype)
    weight = normal(weight_shape, dtype)
    bias = normal(weight_shape[:1], dtype)
    ours = partial(tw.Conv(weight, bias, **options), x) if is_packed else partial(tw.conv, x, weight, bias, **options)
    mode = options.pop("padding_mode", None)
    if mode is None:
        return {OURS: ours, "torch": in_torch("conv{}d", x, weight, bias, **options)}
    pad = in_torch("pad", x, pad=[options.pop("padding")] * 2 * (x.ndim - 2), mode=mode)
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    parameters = [torch.from_numpy(weight), torch.from_numpy(bias)]
    return {OURS: ours, "torch": lambda: convolve(pad(), *parameters, **options)}


def large_filter(size: Shape, taps: Shape, channels: int = 1, dtype: str = "float32") -> Calls:
    """One filter for each channel. torch has no transform, and would take seconds."""
    x = normal((1, channels, *size), dtype)
    weight = normal((channels, 1, *taps), dtype)
    axes = tuple(range(2, x.ndim))
    flipped = np.flip(weight, axes).swapaxes(0, 1).copy()
    return {
        OURS: partial(tw.conv, x, weight, groups=channels),
        "oaconvolve": partial(scipy.signal.oaconvolve, x, flipped, "valid", axes),
        "fftconvolve": partial(scipy.signal.fftconvolve, x, flipped, "valid", axes),
    }


def transposed(shape: Shape, weight_shape: Shape, **options: Any) -> Calls:
    arrays = (normal(shape), normal(weight_shape))
    return {
        OURS: partial(tw.conv_transpose, *arrays, **options),
        "torch": in_torch("conv_transpose{}d", *arrays, **options),
    }


def separable(shape: Shape, taps: int, out_channels: int, stride: int = 1) -> Calls:
    channels = shape[1]
    x = normal(shape)
    depthwise = normal((channels, 1, taps, taps))
    pointwise = normal((out_channels, channels, 1, 1))
    window = {"stride": stride, "padding": taps // 2}
    first = in_torch("conv2d", x, depthwise, groups=channels, **window)
    second = partial(functional.conv2d, weight=torch.from_numpy(pointwise))
    return {OURS: partial(tw.separable_conv, x, depthwise, pointwise, **window), "torch": lambda: second(first())}


def unfolded(shape: Shape, taps: int, **options: Any) -> Calls:
    x = normal(shape)
    return {OURS: partial(tw.im2col, x, taps, **options), "torch": in_torch("unfold", x, kernel_size=taps, **options)}


def folded(shape: Shape, taps: int, **options: Any) -> Calls:
    columns = tw.im2col(normal(shape), taps, **options)
    options |= {"output_size": shape[2:], "kernel_size": taps}
    return {OURS: partial(tw.col2im, columns, **options), "torch": in_torch("fold", columns, **options)}


def csr_transpose(entries: int) -> Calls:
    x = matrix("uniform", entries).to_scipy()
    return {OURS: partial(sparse.transpose, x), "SciPy": lambda: x.T.tocsr()}


def coo_transpose(entries: int) -> Calls:
    x = cube(entries).to_torch()
    # permute can leave the flag set on unsorted entries, and coalesce would then skip the sort.
    return {
        OURS: partial(sparse.transpose, x, (2, 0, 1)),
        "torch": lambda: x.permute(2, 0, 1)._coalesced_(False).coalesce(),
    }


def sparse_file(entries: int, suffix: str, is_read: bool) -> Calls:
    """Reading or writing a matrix. A write gives the file's path, and its folder lasts as long as the calls."""
    x = matrix("uniform", entries).to_scipy().astype(np.float64)
    x = x.tocoo() if suffix == ".mtx" else x
    folder = tempfile.TemporaryDirectory()
    read, write = (
        (scipy.io.mmread, scipy.io.mmwrite) if suffix == ".mtx" else (scipy.sparse.load_npz, scipy.sparse.save_npz)
    )

    def written(name: str, writer: Callable[[Path, Any], None]) -> Path:
        path = Path(folder.name, name + suffix)
        writer(path, x)
        return path

    if is_read:
        path = written("given", write)
        return {OURS: lambda: sparse.read(Path(folder.name, path.name)), "SciPy": partial(read, path)}
    return {OURS: partial(written, "ours", sparse.write), "SciPy": partial(written, "theirs", write)}


FAMILIES: dict[str, dict[str, Case]] = {
    "small": {
        "conv, 4→4, 3×3 on 8×8": partial(layer, (1, 4, 8, 8), (4, 4, 3, 3), padding=1),
        "Conv, the same": partial(layer, (1, 4, 8, 8), (4, 4, 3, 3), padding=1, is_packed=True),
        "conv, 1→6, 5×5 on 28×28": partial(layer, (1, 1, 28, 28), (6, 1, 5, 5)),
        "conv, 16→32, 3×3 on 8×8": partial(layer, (1, 16, 8, 8), (32, 16, 3, 3), padding=1),
        "conv, 2→2, 5 taps on 100": partial(layer, (1, 2, 100), (2, 2, 5)),
        "conv_transpose, 4→4, 2×2 on 8×8": partial(transposed, (1, 4, 8, 8), (4, 4, 2, 2), stride=2),
        "separable_conv, 4→8, 3×3 on 8×8": partial(separable, (1, 4, 8, 8), 3, 8),
        "im2col, 3×3 on 4×8×8": partial(unfolded, (1, 4, 8, 8), 3, padding=1),
        "col2im, the same": partial(folded, (1, 4, 8, 8), 3, padding=1),
    },
    "filters": {
        "31×31 on 1080p": partial(large_filter, (1080, 1920), (31, 31)),
        "The same in float64": partial(large_filter, (1080, 1920), (31, 31), dtype="float64"),
        "15×15 on 3×256×256": partial(large_filter, (256, 256), (15, 15), channels=3),
        "200×200 on 700×700": partial(large_filter, (700, 700), (200, 200)),
        "4,096 taps on 1,000,000": partial(large_filter, (1_000_000,), (4096,)),
        "255 taps on 16,000": partial(large_filter, (16_000,), (255,)),
        "96,000 taps on 2×480,000": partial(large_filter, (480_000,), (96_000,), channels=2),
        "9×9×9 on 96×96×96": partial(large_filter, (96, 96, 96), (9, 9, 9)),
    },
    "channels": {
        "1→1, 3×3 on 720p": partial(layer, (1, 1, 720, 1280), (1, 1, 3, 3), padding=1),
        "1→2, 3×3 on 720p, reflected": partial(
            layer, (1, 1, 720, 1280), (2, 1, 3, 3), padding=1, padding_mode="reflect"
        ),
        "3→3, 5×5 on 512×512": partial(layer, (1, 3, 512, 512), (3, 3, 5, 5), padding=2),
        "3 groups, 5×5, stride 2 on 720p": partial(layer, (1, 3, 720, 1280), (3, 1, 5, 5), groups=3, stride=2),
        "3 groups, 11×1 on 512×512": partial(layer, (1, 3, 512, 512), (3, 1, 11, 1), groups=3),
        "1→1, 127 taps, stride 8 on 480,000": partial(layer, (1, 1, 480_000), (1, 1, 127), stride=8),
        "1→64, 251 taps on 16,000": partial(layer, (1, 1, 16_000), (64, 1, 251)),
        "1→4, 3×3×3 on 64×64×64": partial(layer, (1, 1, 64, 64, 64), (4, 1, 3, 3, 3), padding=1),
        "32→1, 3×3 on 256×256": partial(layer, (1, 32, 256, 256), (1, 32, 3, 3), padding=1),
    },
    "layers": {
        "Conv, ResNet's stem": partial(layer, (1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3, is_packed=True),
        "conv, 64→64, 3×3 on 56×56": partial(layer, (1, 64, 56, 56), (64, 64, 3, 3), padding=1),
        "conv, 512→512, 3×3 on 7×7": partial(layer, (1, 512, 7, 7), (512, 512, 3, 3), padding=1),
        "conv, 256→64, 1×1 on 56×56": partial(layer, (1, 256, 56, 56), (64, 256, 1, 1)),
        "conv, 48→96, 5×5, stride 2 on 60×60": partial(layer, (1, 48, 60, 60), (96, 48, 5, 5), stride=2),
        "conv, 96 groups, 7×7 on 56×56": partial(layer, (1, 96, 56, 56), (96, 1, 7, 7), groups=96, padding=3),
        "conv, 512 groups, 3×3 on 14×14": partial(layer, (1, 512, 14, 14), (512, 1, 3, 3), groups=512, padding=1),
        "conv, 80→128, 5 taps on 1,000": partial(layer, (1, 80, 1000), (128, 80, 5), padding=2),
        "conv, 16→16, 3×3×3 on 24×24×24": partial(layer, (1, 16, 24, 24, 24), (16, 16, 3, 3, 3), padding=1),
        "separable_conv, 32→64, 3×3 on 112×112": partial(separable, (1, 32, 112, 112), 3, 64),
        "separable_conv, 3→16, 5×5 on 400×400": partial(separable, (1, 3, 400, 400), 5, 16, stride=2),
    },
    "transposed": {
        "128→64, 4×4, stride 2 on 32×32": partial(transposed, (1, 128, 32, 32), (128, 64, 4, 4), stride=2, padding=1),
        "512→256, 4×4, stride 2 on 4×4": partial(transposed, (1, 512, 4, 4), (512, 256, 4, 4), stride=2, padding=1),
        "64→3, 4×4, stride 2 on 64×64": partial(transposed, (1, 64, 64, 64), (64, 3, 4, 4), stride=2, padding=1),
        "1→1, 4×4, stride 2 on 360×640": partial(transposed, (1, 1, 360, 640), (1, 1, 4, 4), stride=2, padding=1),
        "1→1, 64 taps, stride 4 on 50,000": partial(transposed, (1, 1, 50_000), (1, 1, 64), stride=4),
        "256→1, 512 taps, stride 128 on 200": partial(transposed, (1, 256, 200), (256, 1, 512), stride=128),
        "32→16, 2×2×2, stride 2 on 16×16×16": partial(transposed, (1, 32, 16, 16, 16), (32, 16, 2, 2, 2), stride=2),
    },
    "patches": {
        "im2col, 3×3 on 64×56×56": partial(unfolded, (1, 64, 56, 56), 3, padding=1),
        "im2col, 3×3, stride 2 on 256×14×14": partial(unfolded, (1, 256, 14, 14), 3, padding=1, stride=2),
        "im2col, 16×16, stride 16 on 3×224×224": partial(unfolded, (1, 3, 224, 224), 16, stride=16),
        "col2im, 3×3 on 64×56×56": partial(folded, (1, 64, 56, 56), 3, padding=1),
        "col2im, 3×3, stride 2 on 256×14×14": partial(folded, (1, 256, 14, 14), 3, padding=1, stride=2),
        "col2im, 16×16, stride 16 on 3×224×224": partial(folded, (1, 3, 224, 224), 16, stride=16),
    },
    "sparse": {
        **{f"transpose, SciPy's CSR of {n:,}": partial(csr_transpose, n) for n in (100, 10_000, 200_000, 2_000_000)},
        **{f"transpose, torch's COO of {n:,}": partial(coo_transpose, n) for n in (100, 10_000, 1_000_000)},
    },
    "files": {
        f"{verb}, {suffix} of {n:,}": partial(sparse_file, n, suffix, verb == "read")
        for suffix in (".mtx", ".npz")
        for verb in ("read", "write")
        for n in (1000, 500_000)
    },
}


def as_arrays(result: Any) -> list[np.ndarray]:
    """Any engine's result, in a form that can be compared. A sparse one is its indices and values, in order."""
    if isinstance(result, np.ndarray) or getattr(result, "layout", None) == torch.strided:
        return [np.asarray(result)]
    tensor = sparse.read(result) if isinstance(result, Path) else sparse.convert(result)
    tensor = tensor.to_coo().coalesce()
    return [np.asarray(tensor.indices, np.float64), np.asarray(tensor.values)]


def difference(calls: Calls) -> float:
    """How far the farthest peer's result is from ours, relative to the largest value."""
    ours, *peers = (as_arrays(call()) for call in calls.values())
    return max(largest_difference(ours, theirs).relative for theirs in peers)


def use_threads(threads: int) -> None:
    os.environ["TILEWRIGHT_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    # SciPy has no public setting for the threads that read and write Matrix Market files.
    scipy.io._fast_matrix_market.PARALLELISM = threads


def main(
    families: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(FAMILIES)}.  [default: all]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="For each case and engine.")] = 0.25,
) -> Report:
    """Print the table. The exit status is 1 if results differ."""
    refuse_unknown(families, FAMILIES)
    warnings.simplefilter("ignore")
    use_threads(threads)
    rows = []
    differences = []
    ratios: dict[str, dict[str, float]] = {}
    for family in families or FAMILIES:
        for title, case in FAMILIES[family].items():
            calls = case()
            differences.append(difference(calls))
            with scipy.fft.set_workers(threads):
                ours, *times = time_in_turns(list(calls.values()), seconds, pauses=threads > 1)
            theirs, peer = min(zip(times, list(calls)[1:]))
            ratios.setdefault(family, {})[title] = theirs / ours
            figures = [f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{theirs / ours:.2f}", f"{differences[-1]:.0e}"]
            rows.append([f"{family}: {title}", peer, *figures])
    yield f"Threads: {threads}"
    yield Table(["Call", "Faster peer", "Tilewright (ms)", "Peer (ms)", "Ratio", "Difference"], rows)
    summary = [
        [
            family,
            str(len(each)),
            f"{statistics.geometric_mean(each.values()):.2f}",
            f"{min(each.values()):.2f}",
            min(each, key=each.get),
        ]
        for family, each in ratios.items()
    ]
    yield Table(["Family", "Calls", "Geometric mean", "Worst", "The worst call"], summary, "calls")
    if not all(each <= TOLERANCE for each in differences):
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
