"""The algorithms for the gradient of a convolution's weights, and one for a depthwise layer's input.

For the weights, the `Problem` is the forward pass's, marked `is_weights_gradient`. Among the `Operands`, `out` holds
`dy` and is read, and `weights` is written.
"""
