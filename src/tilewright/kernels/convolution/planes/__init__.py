"""Kernels for layers of few channels: a vector holds neighbouring pixels of one plane, as they lie in NCHW."""
