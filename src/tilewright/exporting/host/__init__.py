"""The five C functions, in the kernel language. They answer the walker as `runtime/machine.py` does for Python."""
