"""A ring buffer of the most recent rows, stored in one array."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int, PRNGKeyArray

DEFAULT_CAPACITY = 65_536


class Buffer(NamedTuple):
    """An immutable ring buffer. `head` is the next index to write; `size` rows are filled."""

    rows: Float[Array, "capacity ..."]
    head: Int[Array, ""]
    size: Int[Array, ""]

    @classmethod
    def init(cls, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.int32(0), jnp.int32(0))

    @classmethod
    def holding(cls, batch: Array, capacity: int = DEFAULT_CAPACITY) -> Self:
        """Returns a new buffer of `capacity` rows that contains `batch`."""
        return cls.init((capacity, *batch.shape[1:]), batch.dtype).added(batch)

    def added(self, batch: Array) -> Self:
        """Returns the buffer with the rows of `batch` appended, overwriting the oldest rows."""
        batch, capacity = batch[-len(self.rows) :], len(self.rows)
        indices = (self.head + jnp.arange(len(batch))) % capacity
        rows = self.rows.at[indices].set(batch, mode="promise_in_bounds", unique_indices=True)
        size = jnp.minimum(self.size + len(batch), capacity)
        return type(self)(rows, (indices[-1] + 1) % capacity, size)

    def sample(self, key: PRNGKeyArray, count: int) -> Array:
        """Returns `count` rows, sampled uniformly with replacement."""
        return self.rows[jax.random.randint(key, (count,), 0, self.size)]
