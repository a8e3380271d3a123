"""The kernels of each convolution algorithm."""
