"""The algorithm `pruned`, which skips the zeros in constant weights."""

import math

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.weights import HEIGHTS, Blocking, even_pieces, listed
from tilewright.convolution.windows import windows_record
from tilewright.jit import INT64, Target
from tilewright.kernels.convolution.direct import CORNER
from tilewright.kernels.convolution.pruned import QUAD_BYTES, PrunedOptions, pruned
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open

# A row's number in its block, and a list's length, must fit a byte.
_MOST_ROWS = 248
# A near tie goes to the dense algorithms, which can also run in bands.
_MARGIN = 1.05
# Each width is another kernel to compile, so a narrower tile has to save this share of the time.
_WORTH_A_KERNEL = 0.02


class Pruned(Algorithm):
    skips_zeros = True

    def __init__(self, problem: Problem, target: Target) -> None:
        if problem.sparsity is None:
            raise NotApplicable("it needs constant weights, with zeros unless it is asked for")
        super().__init__(problem, target)
        self.lanes = target.lanes(problem.dtype)
        self._typical = problem.typical()
        self._timings = target.timings
        self._entries = dict(zip(HEIGHTS, problem.sparsity.blocks))
        """For each height, the entries of all the lists."""
        self.cut = self._best_blocking()
        self.vectors = self._best_vectors()

    def _best_blocking(self) -> Blocking:
        """The output channels that share a list. Chosen for a large input, so weights are listed once for all sizes."""
        problem = self._typical
        timings = self._timings
        quad = QUAD_BYTES // problem.dtype.itemsize
        channels = round_up(problem.channels, quad)
        rows_in_l1 = int(self.target.l1_bytes * timings.pruned_l1_share) // timings.pruned_tile_bytes
        rows = min(max(rows_in_l1, quad), _MOST_ROWS)
        blocks = even_pieces(math.prod(problem.window.taps) * channels, rows, quad)
        parts = even_pieces(problem.out_channels, timings.pruned_part_channels, max(self.lanes, *HEIGHTS))
        blockings = [Blocking(height, channels, *blocks, *parts) for height in HEIGHTS]
        return min(blockings, key=lambda cut: self._tile_cycles(cut, self._most_vectors(cut)) / self._most_vectors(cut))

    def _best_vectors(self) -> int:
        """The widest tile that is nearly the fastest."""
        times = {vectors: self._total_cycles(vectors) for vectors in range(1, self._most_vectors(self.cut) + 1)}
        enough = min(times.values()) * (1 + _WORTH_A_KERNEL)
        return max(vectors for vectors, cycles in times.items() if cycles <= enough)

    def _most_vectors(self, cut: Blocking) -> int:
        """The registers must hold a tile's sums, a weight, and any pixels that are used more than once."""
        spare = self.target.registers - 1
        fitting = spare - 1 if cut.height == 1 else spare // (cut.height + 1)
        return min(self._timings.pruned_tile_bytes // self.target.vector_bytes, fitting)

    def _chains(self, cut: Blocking, vectors: int) -> int:
        return 2 if cut.height * vectors < self._timings.pruned_least_sums else 1

    def _tiles(self, problem: Problem, vectors: int) -> int:
        return ceil_div(problem.pixels, vectors * self.lanes)

    def _total_cycles(self, vectors: int) -> float:
        return self._tiles(self._typical, vectors) * self._tile_cycles(self.cut, vectors)

    def _tile_cycles(self, cut: Blocking, vectors: int) -> float:
        """The time of one tile of pixels, over all groups."""
        timings = self._timings
        entries = self._entries[cut.height]
        sums = cut.height * vectors
        entry_cycles = max(
            sums / timings.multiply_adds,
            (vectors + cut.height) / timings.scattered_loads_per_cycle,
            timings.scattered_latency / self._chains(cut, vectors),
        )
        channels = self._typical.groups * cut.parts * cut.part
        # After the first block, only the lists that hold a weight are visited.
        lists = min(channels // cut.height * cut.blocks, channels // cut.height + entries)
        multiplying = entries * entry_cycles + lists * (timings.pruned_list_cycles + sums * timings.pruned_sum_cycles)
        packings = self._typical.groups * ceil_div(cut.parts, self._parts_in_cache(cut))
        writing = channels * vectors * timings.pruned_write_cycles
        return packings * self._packing_cycles(cut, vectors) + multiplying + writing

    def _packing_cycles(self, cut: Blocking, vectors: int) -> float:
        transposing = cut.blocks * cut.block * self._timings.pruned_pack_cycles
        loading = math.prod(self._typical.window.taps) * self.lanes * self._timings.pruned_tap_cycles
        return vectors * max(transposing, loading)

    def _parts_in_cache(self, cut: Blocking) -> int:
        """Every block passes over a task's sums, so they take a quarter of L2 at most."""
        return max(1, self.target.l2_bytes // 4 // (cut.part * self._timings.pruned_tile_bytes))

    def cost(self) -> Cost:
        problem = self.problem
        cut = self.cut
        weight_bytes = self._entries[cut.height] * (1 + cut.height * problem.dtype.itemsize)
        rows = cut.block + min(cut.parts, self._parts_in_cache(cut)) * cut.part
        scratch_bytes = rows * self.vectors * self.target.vector_bytes
        cycles = _MARGIN * self._total_cycles(self.vectors)
        return self.blocked_cost(cycles, weight_bytes, self._tiles(problem, self.vectors), scratch_bytes)

    def lower(self, planner: Planner, operands: Operands) -> None:
        problem = self.problem
        window = self.problem.window
        cut = self.cut
        dtype = self.problem.dtype
        epilogue, arguments = operands.bind(planner)
        padded = any(is_open(amount) or amount > 0 for amount in (*window.padding, *window.end_padding))
        ragged = problem.out_channels % self.lanes != 0
        chains = self._chains(cut, self.vectors)
        options = PrunedOptions(dtype, window.rank, self.vectors, cut.height, chains, padded, ragged, epilogue)
        width = self.vectors * self.lanes
        each = self._parts_of_a_task(planner.threads)
        planner.call(
            planner.kernel(pruned, options),
            problem.groups * self._tiles(problem, self.vectors) * ceil_div(cut.parts, each),
            windows=windows_record(planner, problem, operands),
            weights=listed(operands.weights, cut)._asdict(),
            out_channels=problem.out_channels,
            each=each,
            table=planner.scratch((CORNER + window.rank, width + self.target.lanes(INT64)), INT64),
            block=planner.scratch((cut.block, width), dtype),
            sums=planner.scratch((each, cut.part, width), dtype),
            **arguments,
        )

    def _parts_of_a_task(self, threads: int) -> int:
        """Each task packs its own tile, so tasks are only as small as it takes to even out the threads."""
        problem = self._typical
        cut = self.cut
        tiles = problem.groups * self._tiles(problem, self.vectors)
        part_cycles = self._tile_cycles(cut, self.vectors) / problem.groups / cut.parts

        def cycles_of_a_thread(each: int) -> float:
            tasks = ceil_div(tiles * ceil_div(cut.parts, each), threads)
            return tasks * (self._packing_cycles(cut, self.vectors) + each * part_cycles)

        return min(range(min(cut.parts, self._parts_in_cache(cut)), 0, -1), key=cycles_of_a_thread)
