"""Reductions over a node's actions, in forms that a CPU vectorises."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

BLOCK_SIZE, MAX_BLOCK_COUNT = 32, 12
"""XLA turns a reduction of more than `BLOCK_SIZE` entries into scalar code on a CPU."""
MIN_INT, MAX_INT = -(2**31), 2**31 - 1


def _combine_blocks(
    values: Array, axis: int, combine: Callable[[Array, Array], Array], identity: int
) -> Array:
    """Shortens `axis` of `values` to `BLOCK_SIZE`, preserving its reduction by `combine`."""
    size = values.shape[axis]
    if not BLOCK_SIZE < size <= BLOCK_SIZE * MAX_BLOCK_COUNT:
        return values
    # The last block overlaps the one before it.
    result = lax.slice_in_dim(values, size - BLOCK_SIZE, size, axis=axis)
    is_repeated = lax.broadcasted_iota(jnp.int32, result.shape, axis) < -size % BLOCK_SIZE
    result = jnp.where(is_repeated, identity, result)
    for start in range(0, size - BLOCK_SIZE, BLOCK_SIZE):
        result = combine(result, lax.slice_in_dim(values, start, start + BLOCK_SIZE, axis=axis))
    return result


def compute_sum(values: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Returns `values.sum(axis, keepdims=True)`. In this module, `axis` is non-negative."""
    return _combine_blocks(values, axis, lax.add, 0).sum(axis, keepdims=True)


def _compute_integer_max(values: Int[Array, "..."], axis: int) -> Int[Array, "..."]:
    return _combine_blocks(values, axis, lax.max, MIN_INT).max(axis, keepdims=True)


def _flip_negative_bits(bits: Array) -> Array:
    # The resulting integers sort like the floats, and only integer extrema are vectorised.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _to_sortable_bits(values: Array) -> Array:
    return _flip_negative_bits(lax.bitcast_convert_type(values, jnp.int32))


def compute_max(values: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Returns `values.max(axis, keepdims=True)`."""
    max_bits = _compute_integer_max(_to_sortable_bits(values), axis)
    return lax.bitcast_convert_type(_flip_negative_bits(max_bits), jnp.float32)


def compute_min(values: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Returns `values.min(axis, keepdims=True)`."""
    return -compute_max(-values, axis)


def compute_argmax(values: Float[Array, "..."], axis: int) -> Int[Array, "..."]:
    """Returns the index of the first maximum of `values` along `axis`."""
    sortable_bits = _to_sortable_bits(values)
    indices = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    is_max = sortable_bits == _compute_integer_max(sortable_bits, axis)
    return _combine_blocks(jnp.where(is_max, indices, MAX_INT), axis, lax.min, MAX_INT).min(axis)
