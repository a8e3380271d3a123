"""The ops of training: the backward kinds, and the batch norm that takes its statistics from the batch."""
