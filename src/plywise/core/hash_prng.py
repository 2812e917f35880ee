"""A JAX random number generator for programs that sample at many sites, and must compile quickly.

XLA compiles the generator again at each site. This one has 18 operations, where Philox has 130:
value `i` of a key is `mix(mix(i + key[0]) ^ key[1])`. It is not a cipher, so keys must be random
rather than consecutive: obtain the first one from a split of a Philox key.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, Float32, PRNGKeyArray, UInt32


def _mix_bits(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijective xorshift-multiply hash, with constants from Wellons's Hash Prospector."""
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)


def _hash_counters(key: Array, counters: Array) -> Array:
    return _mix_bits(_mix_bits(counters + key[0]) ^ key[1])


def _generate_bits(key: Array, bit_width: int, shape: Sequence[int]) -> Array:
    if bit_width > 32:
        raise TypeError(f"this generator supports at most 32 bits per value, got {bit_width}")
    counters = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _hash_counters(key, counters).astype(f"uint{bit_width}")


_GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _mix_bits(jnp.array([1, 2], np.uint32) + 2 * seed.astype(np.uint32)),
    split=lambda key, shape: _generate_bits(key, 32, (*shape, 2)),
    random_bits=_generate_bits,
    # The complement keeps these counters apart from those of `split`.
    fold_in=lambda key, data: _hash_counters(key, ~(2 * data + jax.lax.iota(np.uint32, 2))),
    name="plywise_hash",
    tag="hash",
)


def hash_rows(rows: Float32[Array, "*batch columns"]) -> UInt32[Array, "*batch"]:
    """Returns a hash of the bits of each row."""
    columns = jax.lax.broadcasted_iota(np.uint32, rows.shape, rows.ndim - 1)
    bits = jax.lax.bitcast_convert_type(rows, np.uint32)
    return _mix_bits(_mix_bits(bits + _mix_bits(columns + 1)).sum(-1, dtype=np.uint32))


def convert_to_hash_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Returns a key of this generator with the 64 bits of `key`, which must come from a split."""
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_GENERATOR)
