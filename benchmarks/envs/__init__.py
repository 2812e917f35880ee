"""Environments and reward functions that only the benchmarks use."""
