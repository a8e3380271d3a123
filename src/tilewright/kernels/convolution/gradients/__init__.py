"""The kernels of a convolution's gradients. That of the weights is summed in parts, which the shape alone sets."""
