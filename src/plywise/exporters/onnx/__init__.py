"""Converts a traced JAX program to ONNX."""
