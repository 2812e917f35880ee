"""A sum tree that samples slots in proportion to their priorities (Schaul et al., 2016)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.core.devices import prevent_fusion, uses_cpu_kernels
from plywise.core.sharding import replicate_tree

BRANCHING_FACTOR = 32
"""Large, so that a million slots need four levels, each processed by a few vector operations."""


def _write_entries(level: Array, indices: tuple[Array, Array], values: Array) -> Array:
    """Returns `level` with the non-negative `values` at `indices`, which may contain duplicates.

    A CPU writes in order, so the last duplicate is kept. A GPU writes in any order, so the largest
    is kept, by two scatters whose results do not depend on the order.
    """
    if uses_cpu_kernels():
        return level.at[indices].set(values, mode="drop")
    return level.at[indices].min(0.0, mode="drop").at[indices].max(values, mode="drop")


class SumTree(NamedTuple):
    levels: tuple[Float[Array, "nodes children"], ...]
    """The leaf level first. Each entry of a higher level is the sum of one row of the previous."""
    max_priority: Float[Array, ""]
    """The maximum priority so far. New rows receive it, so that they are sampled soon."""

    @classmethod
    def init(cls, slot_count: int) -> Self:
        node_counts = [-(-slot_count // BRANCHING_FACTOR)]
        while node_counts[-1] > 1:
            node_counts.append(-(-node_counts[-1] // BRANCHING_FACTOR))
        return cls(
            tuple(
                jnp.zeros((node_count, BRANCHING_FACTOR), jnp.float32) for node_count in node_counts
            ),
            jnp.float32(1),
        )

    def get_priorities(self, slots: Int[Array, " count"]) -> Float[Array, " count"]:
        return self.levels[0][slots // BRANCHING_FACTOR, slots % BRANCHING_FACTOR]

    def write_priorities(self, slots: Int[Array, " count"], values: Float[Array, " count"]) -> Self:
        """Returns the tree with the priorities of `slots` set to `values`. Skips negative slots."""
        # With sharded values, XLA would all-reduce every level.
        slots, values = replicate_tree((slots, values))
        max_priority = jnp.maximum(self.max_priority, jnp.where(slots < 0, 0, values).max())
        levels = []
        for level in self.levels:
            node = jnp.where(slots < 0, len(level), slots // BRANCHING_FACTOR)
            levels.append(_write_entries(level, (node, slots % BRANCHING_FACTOR), values))
            # Sums are recomputed from the children, so that rounding errors do not accumulate.
            slots, values = slots // BRANCHING_FACTOR, levels[-1].at[node].get(mode="clip").sum(-1)
        return type(self)(tuple(levels), max_priority)

    def sample(self, key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
        """Returns `count` slots, sampled with replacement in proportion to their priorities."""
        node = jnp.zeros(count, jnp.int32)
        uniforms = prevent_fusion(jax.random.uniform(key, (len(self.levels), count, 1)))
        for level, uniform_samples in zip(reversed(self.levels), uniforms, strict=True):
            children = level[node]
            cumulative_sums = jnp.where(children > 0, children.cumsum(-1), -1)
            node = node * BRANCHING_FACTOR + (
                cumulative_sums >= uniform_samples * cumulative_sums.max(-1, keepdims=True)
            ).argmax(-1)
        return node
