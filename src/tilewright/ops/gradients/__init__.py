"""The ops of training: the backward kinds, and the batch norm that takes its statistics from the batch."""

# Importing a family enters its operators in `KINDS`.
from tilewright.ops.gradients import activations, convolution, normalisation, pooling, summing  # noqa: F401
