"""Elementwise functions, alone or as an epilogue, and copies between layouts."""
