"""The kernels of the gradient of a convolution's weights. They sum over pixels, in parts that the shape alone sets."""
