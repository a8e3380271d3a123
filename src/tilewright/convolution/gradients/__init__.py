"""The algorithms for the gradient of a convolution's weights.

Their `Problem` is the forward pass's, marked `is_weights_gradient`. Among their `Operands`, `out` holds `dy` and is
read, and `weights` is written.
"""
