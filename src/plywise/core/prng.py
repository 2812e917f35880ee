"""Derives independent pseudorandom streams from one seed.

Every sample is a function of the seed, a stream and counters, so a checkpoint needs no generator
state, and consecutive seeds share no episode.
"""

import enum
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike, NDArray

from plywise.core.devices import prevent_fusion, uses_cpu_kernels
from plywise.core.mulhi_lowering import register_mulhi_lowering

register_mulhi_lowering()

type KeyData = NDArray[np.uint32] | Array
"""The raw data of a key, [2]. `wrap_key` converts it to a JAX key."""

DUMMY_KEY = np.zeros(2, np.uint32)
"""Key data for calls in which only the shape of the key matters."""


class Stream(enum.IntEnum):
    # Stored runs depend on these values: append new members, and never renumber.
    WEIGHTS = 0
    RESETS = 1
    COLLECTION = 2
    UPDATES = 3
    EVALUATIONS = 4
    EVALUATION_EPISODES = 5
    OPPONENT = 6
    WORKERS = 7
    RESTARTS = 8
    FITTED_Q_EVALUATIONS = 9


def derive_key(seed: int, stream: Stream, *counters: int) -> NDArray[np.uint32]:
    """Returns raw key data for `seed`, `stream` and `counters`, without any JAX compilation."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *counters))
    return np.asarray(sequence.generate_state(2), np.uint32)


def offset_key(key: KeyData, offsets: Any) -> Any:
    """Returns the key data for each of `offsets` from `key`, with one NumPy or JAX addition.

    Philox is a counter-based cipher, so keys that differ by 1 give independent samples.
    """
    increments = (np.uint32(0) + offsets).astype(np.uint32)[..., None]
    key_shape = (1,) * (increments.ndim - 1) + (2,)
    return key.reshape(key_shape) + increments * np.array([0, 1], np.uint32).reshape(key_shape)


def derive_seed(seed: int, stream: Stream, *counters: int) -> int:
    """Returns a 31-bit seed, which every environment accepts."""
    return int(derive_key(seed, stream, *counters)[0] >> 1)


def derive_long_seed(seed: int, stream: Stream, *counters: int) -> int:
    """Returns a 63-bit seed, for use as a replacement for a run's seed."""
    high, low = derive_key(seed, stream, *counters).tolist()
    return high << 31 ^ low


def wrap_key(data: ArrayLike) -> PRNGKeyArray:
    """Returns the JAX key for the raw key `data`."""
    # Sampling with Philox compiles in a fifth of the time of JAX's default generator.
    return jax.random.wrap_key_data(data, impl="philox4x32")  # type: ignore[arg-type]


def sample_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Returns standard normal samples, computed once.

    Otherwise XLA on a CPU repeats the generator's 200 operations in every kernel that depends on
    the samples, which slows both compilation and execution.
    """
    # XLA vectorises the generator only along the last axis. The samples depend only on their order.
    flat_shape = (math.prod(shape),) if uses_cpu_kernels() else shape
    return prevent_fusion(jax.random.normal(key, flat_shape)).reshape(shape)


def split_key(key: PRNGKeyArray, shape: int | tuple[int, ...] = 2) -> PRNGKeyArray:
    """Returns `jax.random.split(key, shape)`, computed once, as in `sample_normal`."""
    return prevent_fusion(jax.random.split(key, shape))


def split_update_key(key: KeyData) -> PRNGKeyArray:
    """Splits `key` into one key for sampling the minibatch and one for `agent.learn`."""
    return split_key(wrap_key(key))
