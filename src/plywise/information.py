"""Mutual information bounds and negative samplers, for custom JAX losses."""

from plywise.maths.information_bounds import Average, Bound, bound, false_pairs
from plywise.maths.ring_buffer import Buffer

__all__ = ["Average", "Bound", "Buffer", "bound", "false_pairs"]
