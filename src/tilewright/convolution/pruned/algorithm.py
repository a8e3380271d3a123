"""The algorithm `pruned`, which skips the zeros in constant weights."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.weights import HEIGHTS, Cut, even_pieces, listed
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.pruned import CORNER, QUAD_BYTES, Strip, pruned
from tilewright.runtime.memory import ceil_div, round_up
from tilewright.runtime.planner import Planner

# The length of a strip, and so of a block's row: 64 float32 pixels. A weight's load is then shared by 4 to 16 vectors.
_ROW_BYTES = 256
# A block leaves an eighth of L1 to the weights and sums that stream past. From 96 to 128 rows were equally fast.
_BLOCK_SHARE = 7 / 8
# Lists hold bytes. Parts of 64 and 256 output channels were no faster, and smaller ones give more threads a task.
_MOST_ROWS, _PART = 248, 128
# Loads from scattered rows reach 1.65 of the 2 a cycle. A product waits for such a load, so its chain is slower too.
_CHAIN_CYCLES, _LOADS_PER_CYCLE = 4.8, 1.65
# Fitted on Zen 3: to start a list, and to add one of its vectors to the sums in memory.
_LIST_CYCLES, _SUM_CYCLES = 6, 1.2
# The same, to turn one vector on its way in, and on its way out through the epilogue.
_FILL_CYCLES, _WRITE_CYCLES = 2.0, 3.0
# A near tie goes to the dense algorithms, which can also run in bands.
_MARGIN = 1.05
# Each width is another kernel to compile, so a narrower strip has to save this share of the time.
_WORTH_A_KERNEL = 0.02


class Pruned(Algorithm):
    skips_zeros = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.pattern is None:
            raise NotApplicable("it needs constant weights, with zeros unless it is asked for")
        super().__init__(problem, target)
        self.lanes, self.entries = target.lanes(problem.dtype), dict(zip(HEIGHTS, problem.pattern.blocks))
        quad = QUAD_BYTES // problem.dtype.itemsize
        channels = round_up(problem.channels, quad)
        rows = min(max(int(target.l1_bytes * _BLOCK_SHARE) // _ROW_BYTES, quad), _MOST_ROWS)
        blocks = even_pieces(math.prod(problem.window.taps) * channels, rows, quad)
        parts = even_pieces(problem.out_channels, _PART, max(self.lanes, *HEIGHTS))
        # The height is chosen for a large input, so that the weights are listed once for all sizes.
        cuts = [Cut(height, channels, *blocks, *parts) for height in HEIGHTS]
        self.cut = min(cuts, key=lambda cut: self._cycles(cut, self._widest(cut)) / self._widest(cut))
        times = {vectors: self._total_cycles(vectors) for vectors in range(self._widest(self.cut), 0, -1)}
        enough = min(times.values()) * (1 + _WORTH_A_KERNEL)
        self.vectors = next(vectors for vectors, cycles in times.items() if cycles <= enough)

    def _widest(self, cut: Cut) -> int:
        """The most vectors in a strip. Beside the sums, registers hold a weight, and pixels that are used again."""
        spare = self.target.registers - 1
        fitting = spare - 1 if cut.height == 1 else spare // (cut.height + 1)
        return min(_ROW_BYTES // self.target.vector_bytes, fitting)

    def _chains(self, cut: Cut, vectors: int) -> int:
        """Seven sums nearly cover the latency of two units, and twice as many would not fit 16 registers."""
        return 2 if cut.height * vectors < 7 else 1

    def _strips(self, vectors: int) -> int:
        return ceil_div(self.problem.pixels, vectors * self.lanes)

    def _total_cycles(self, vectors: int) -> float:
        return self._strips(vectors) * self._cycles(self.cut, vectors)

    def _cycles(self, cut: Cut, vectors: int) -> float:
        """The time of one strip, over all groups."""
        groups, entries, sums = self.problem.groups, self.entries[cut.height], cut.height * vectors
        step = max(
            sums / self.target.multiply_adds,
            (vectors + cut.height) / _LOADS_PER_CYCLE,
            _CHAIN_CYCLES / self._chains(cut, vectors),
        )
        channels = groups * cut.parts * cut.part
        lists = min(channels // cut.height * cut.blocks, channels // cut.height + entries)
        turns = groups * cut.blocks * cut.block * ceil_div(cut.parts, self._parts_in_cache(cut)) * _FILL_CYCLES
        return (
            entries * step + lists * (_LIST_CYCLES + sums * _SUM_CYCLES) + vectors * (turns + channels * _WRITE_CYCLES)
        )

    def _parts_in_cache(self, cut: Cut) -> int:
        """Every block passes over a task's sums, so they take a quarter of L2 at most."""
        return max(1, self.target.l2_bytes // 4 // (cut.part * _ROW_BYTES))

    def cost(self) -> Cost:
        problem, cut = self.problem, self.cut
        weight_bytes = self.entries[cut.height] * (1 + cut.height * problem.dtype.itemsize)
        rows = cut.block + min(cut.parts, self._parts_in_cache(cut)) * cut.part
        scratch_bytes = rows * self.vectors * self.target.vector_bytes
        return self.blocked_cost(
            _MARGIN * self._total_cycles(self.vectors), weight_bytes, self._strips(self.vectors), scratch_bytes
        )

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem, window, cut, dtype = self.problem, self.problem.window, self.cut, self.problem.dtype
        epilogue, arguments = operands.bind(planner)
        padded = any(amount > 0 for amount in (*window.padding, *window.end_padding))
        chains, ragged = self._chains(cut, self.vectors), problem.out_channels % self.lanes != 0
        strip = Strip(dtype, window.rank, self.vectors, cut.height, chains, padded, ragged, epilogue)
        strips, width = problem.groups * self._strips(self.vectors), self.vectors * self.lanes
        each = self._parts_of_a_task(strips, planner.threads)
        planner.call(
            planner.kernel(pruned, strip),
            strips * ceil_div(cut.parts, each),
            out_channels=problem.out_channels,
            each=each,
            table=planner.scratch((width, CORNER + window.rank), INT64),
            block=planner.scratch((cut.block, width), dtype),
            sums=planner.scratch((each, cut.part, width), dtype),
            **listed(operands.weights, cut)._asdict(),
            windows=windows_record(planner, problem, operands),
            **arguments,
        )

    def _parts_of_a_task(self, strips: int, threads: int) -> int:
        """Tasks that share a strip each turn it, so they are no smaller than it takes to even out the threads."""
        cut = self.cut
        fill = cut.blocks * cut.block * self.vectors * _FILL_CYCLES
        part = self._cycles(cut, self.vectors) / self.problem.groups / cut.parts
        sizes = range(min(cut.parts, self._parts_in_cache(cut)), 0, -1)
        return min(sizes, key=lambda each: ceil_div(strips * ceil_div(cut.parts, each), threads) * (fill + each * part))
