"""Translates ONNX models."""
