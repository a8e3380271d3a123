"""The speeds that were fitted to CPUs. Cost estimates and block sizes read them from a `Target`."""

from typing import NamedTuple


class Timings(NamedTuple):
    """Times are in cycles. The defaults were fitted on Zen 3 and Zen 5."""

    # The core

    multiply_adds: float = 2
    """Vector multiply-adds of floats in one cycle."""
    multiply_add_latency: int = 4
    loads_per_cycle: float = 2
    instructions_per_cycle: float = 6
    """The rate of issue limits only narrow tiles, which have few multiply-adds for each load."""
    blend_cycles: float = 0.1
    """What a blend of two vectors takes from the multiply-adds. Zen has other pipes for it, and Intel has not."""
    int16_cycles: float = 2.5
    byte_cycles: float = 6
    """To add two int16 products, or four of bytes, to each lane of a vector. The defaults are for the plain form."""
    finishing_cycles: float = 2
    scaled_finishing_cycles: float = 2.7
    """To store one vector of a tile's sums, and the same for int16 sums that are multiplied by two scales first."""
    guarded_slowdown: float = 1.06
    """The cost of testing bytes for saturation, and of the few steps that fail the test even after a ReLU."""
    guarded_finishing_cycles: float = 5
    """`finishing_cycles` with each vector's share of starting that test, which rules it out for sums of a few steps."""
    widened_slowdown: float = 1.8
    """Where most steps fail that test, a 6x4 tile takes 116 operations and not 72."""

    # Memory

    memory_bytes_per_cycle: float = 6
    """One core streams about 20 GB/s from memory, at about 3 GHz."""
    last_cache_bytes_per_cycle: float = 20
    """The maps between layers, and weights that are read again, mostly come from the last cache."""
    cached_weight_bytes: int = 16 << 20
    """Weights up to this size stay in the last cache when a layer runs alone, but seldom inside a network."""
    cached_map_bytes: int = 16 << 20
    """So much of a layer's two maps stays in the last cache. On maps of 29 to 77 MB, Winograd waited for the rest."""
    l2_cycles_per_line: float = 2.5
    """A deep panel outgrows L1, so each tile reads it from L2. On 16 rows, 8x2 tiles were 22% faster than 4x4."""

    packing_vector_cycles: float = 6
    """To transpose or round one vector of weights, which is read twice, and to store it in its panel."""
    packing_cycles_per_byte: float = 0.5
    reorder_cycles_per_byte: float = 0.3
    """To pack or transform weights, and to turn planes into pixels or back. Both were fitted on Skylake."""

    # Turning an input into int16: to start a row, and for each vector of it.

    scaling_row_cycles: float = 4
    scaling_vector_cycles: float = 2.5
    widening_row_cycles: float = 4
    widening_vector_cycles: float = 0.8
    scaling_line_cycles: float = 70
    """A few rows that are scaled by themselves wait for their square roots. It was fitted to strips, on Zen 5."""

    byte_to_float_cycles: float = 1.5
    """To turn a vector of bytes into floats, less their zero point."""

    # direct and im2col

    tap_cycles: float = 1.5
    """To find where one row of a tile reads one run of taps. It was fitted to layers of one input channel."""
    gather_pixel_cycles: float = 4
    gather_run_cycles: float = 3
    gather_vector_cycles: float = 2
    """For im2col to set up one pixel, to start one run of taps, and to copy one vector."""
    stem_line_cycles: float = 30
    """For a stem to start one line of its padded copy."""

    # Skipping zero inputs. These were fitted on Zen 5.

    skipping_l1_share: float = 3 / 4
    """A slab of weights leaves the rest of L1 to the inputs and sums that stream past."""
    skipping_load_slowdown: float = 1.15
    """Lines on their way into L1 compete with loads, and a tile of one row already uses every load slot."""
    skipping_slab_cycles: float = 20
    skipping_sum_cycles: float = 0.5
    """For a tile to start and leave a slab, mostly by a mispredicted branch, and to load and store one of its sums."""
    skipping_line_cycles: float = 1.3
    """What the first tiles of a slab wait for each line of its weights."""
    listing_slab_cycles: float = 4
    listing_vector_cycles: float = 2.5
    """To list the zeros of one row in a slab, and for each vector of it."""

    # depthwise and bands

    depthwise_tile_cycles: float = 20
    depthwise_line_cycles: float = 3
    depthwise_load_cycles: float = 1
    """To start and store one tile, to start one line of taps, and to load one vector of input."""
    depthwise_block_cycles: float = 40
    depthwise_term_cycles: float = 0.3
    """In integers, to start a tile's block of channels, and to interleave one term of a vector of words."""
    halving_cycles: float = 1.5
    """To add one half of a vector to the other, on the way to the sum of its lanes."""
    band_overhead: float = 0.01
    """The share by which a band's shorter loops slow its arithmetic. Bands of up to three times L2 seldom gained."""

    # Winograd

    winograd_point_cycles: float = 2.1
    winograd_spill_cycles: float = 0.06
    """To transform one vector of one point: its load and store, and a part for each point of the patch."""
    winograd_set_up_vectors: float = 1.5
    """Finding a patch's pixels, and testing them against the padding, takes as long as this many more vectors."""
    winograd_hidden_vectors: float = 1.25
    """The part of that which does not show for a patch's first phase. It was fitted to layers of 3 to 16 channels."""
    winograd_narrow_output_share: float = 0.5
    """Under 4 or more taps, few of a patch's points are outputs. It was fitted to layers of 3 to 8 channels."""
    winograd_sweep_channels: int = 64
    """Transforming back 64 channels at a time, and not 16, was 5% faster. More gained nothing."""
    winograd_on_the_fly_slowdown: float = 1
    """How much further from the peak an inner loop is that transforms its weights, and waits for them."""
    winograd_least_patches: int = 12
    winograd_most_patches: int = 48
    """The range of a block whose weights stay in the cache."""
    winograd_patches_for_large_weights: int = 72
    """On 256 channels, 64 patches were 7% faster as one block than as two. Larger blocks gained nothing."""

    # Kernels on planes. These were fitted on Skylake.

    planar_line_cycles: float = 12
    planar_copy_cycles: float = 3
    """To find what one tap of a vector of windows lies on, and to copy that vector for one channel."""
    planar_sum_cycles: float = 4
    planar_plane_cycles: float = 100
    """To store one vector of sums, and to start a block of pixels."""

    # Attention and recurrent layers

    softmax_cycles: float = 10
    """The exponential and the other work on one vector of attention's scores, beside its two products."""
    recurrent_bytes_per_cycle: float = 4
    """What one core reads from beyond its own cache, where a large recurrent layer's weights lie."""

    # pruned

    pruned_tile_bytes: int = 256
    """The pixels of a tile: 64 in float32. A weight's load is then shared by 4 to 16 vectors."""
    pruned_l1_share: float = 7 / 8
    """A block leaves the rest of L1 to the weights and sums that stream past. 96 to 128 rows were equally fast."""
    pruned_part_channels: int = 128
    """Parts of 64 and 256 output channels were no faster. A channel's number in its part must fit a byte."""
    pruned_least_sums: int = 7
    """So many sums nearly cover the latency of two units, and twice as many would not fit 16 registers."""
    scattered_loads_per_cycle: float = 1.65
    scattered_latency: float = 4.8
    """The rate of loads from scattered rows, and the latency of a multiply-add that waits for one."""
    pruned_list_cycles: float = 6
    pruned_sum_cycles: float = 1.2
    """To start a list of weights, and to add one of its vectors to the sums in memory."""
    pruned_pack_cycles: float = 2
    pruned_write_cycles: float = 3
    """To transpose one vector on its way in, and on its way out through the epilogue."""
    pruned_tap_cycles: float = 4
    """To find and load one tap of one pixel, however few its channels. It was fitted to layers of 3 to 16."""

    # fft. These were fitted to twenty 1-D, 2-D and 3-D layers, over all their tile sizes.

    fft_pass_cycles: float = 3.6
    fft_spilled_pass_cycles: float = 6
    """One point of one pass of butterflies, in a tile that L2 holds and in a larger one."""
    fft_read_cycles: float = 4
    fft_write_cycles: float = 22
    fft_tile_cycles: float = 100
    """To read one vector of input into a tile, to check and write one of output, and to find where a tile lies."""
    fft_mirror_cycles: float = 10
    fft_vector_cycles: float = 7
    """To start and store the sums of f and -f, and to go on to their next vector of channels, which lies far away."""
    fft_block_pairs: int = 4
    fft_block_bytes: int = 4 << 20
    """So many pairs of tiles use each weight long enough to hide its way from memory, if their spectra stay in L3."""


XEONS = frozenset(
    {
        "skylake-avx512",
        "icelake-server",
        "sapphirerapids",
        "emeraldrapids",
        "graniterapids",
    }
)
"""LLVM's names for Intel's server CPUs. Their last cache is spread over a mesh, and shared by dozens of cores."""


def on_xeon(timings: Timings) -> Timings:
    """Rough fits to Skylake alone, where one core streams 9 GB/s from memory and 18 from the last cache."""
    return timings._replace(
        instructions_per_cycle=3.3,
        blend_cycles=0.5,
        memory_bytes_per_cycle=4.5,
        last_cache_bytes_per_cycle=9,
        cached_weight_bytes=0,
        tap_cycles=3,
        depthwise_tile_cycles=70,
        winograd_point_cycles=3.5,
        winograd_spill_cycles=0.1,
        winograd_hidden_vectors=0,
        winograd_narrow_output_share=1,
        winograd_on_the_fly_slowdown=1.1,
        fft_pass_cycles=7,
        fft_spilled_pass_cycles=12,
        fft_read_cycles=8,
        fft_write_cycles=26,
    )
