"""The kernels of a convolution's gradients. The weights' sums over pixels, in parts that the shape alone sets."""
