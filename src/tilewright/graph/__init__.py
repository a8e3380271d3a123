"""The graph of ops and logical tensors, its passes, and its compilation into plans."""
