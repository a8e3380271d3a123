"""Translates the functional ATen graphs that torch.compile captures."""
