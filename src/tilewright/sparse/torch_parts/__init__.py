"""The parts of the bridge to torch: patterns of entries, the forward sort, and autograd."""
