"""A depthwise layer and the pointwise one after it, with only a block of pixels between them."""

from tilewright.jit import Builder, Value
from tilewright.kernels.depthwise import PIXELS, Depthwise, Stencil
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, from_matrix, multiply_block, panels_argument
from tilewright.kernels.loops import product, share, walk


def separable(k: Builder, stencil: Stencil, gemm: Gemm) -> None:
    """out = epilogue(middle @ weights), where `middle` is the depthwise layer's result for the task's `each` tiles."""
    x, layer = k.tensor("x", gemm.dtype, stencil.rank + 2), Depthwise(k, stencil)
    middle = Output(k, gemm.dtype, stencil.epilogue, "middle", scratch=True)
    weights, out, each = panels_argument(k, "weights", gemm, 3), Output(k, gemm.dtype, gemm.epilogue), k.size("each")
    grid = (x.shape[0], *layer.window.out_size[:-1], layer.tiles)

    def first_pixel(tile: Value) -> Value:
        return tile // layer.tiles * layer.window.out_size[-1] + tile % layer.tiles * PIXELS

    start, stop = share(k, k.task, each, product(grid))
    first = first_pixel(start)
    with walk(k, start, stop, grid) as ((image, *outer, tile), number):
        row = first_pixel(number)
        layer.tile(
            lambda position: x[(image, *position)],
            x.shape[1:-1],
            [*outer, tile * PIXELS],
            lambda step, *rest: middle.write(row + step, *rest, at=row - first + step),
        )
    block = Block(first_pixel(stop) - first, lambda row: first + row, (0, weights.shape[0]), 0, out.view.shape[1])
    multiply_block(k, gemm, block, weights, out, from_matrix(middle.view))
