"""Proportional sampling from the sum tree."""

import jax
import jax.numpy as jnp
import numpy as np

from plywise.replay.sum_tree import SumTree

KEY = jax.random.key(0)


def test_multi_level_sum_tree_samples_in_proportion_to_priorities():
    indices, values = jnp.array([3, 40, 1500, -1, 1999]), jnp.float32([1, 2, 3, 99, 4])
    tree = jax.jit(lambda: SumTree.init(2000).write_priorities(indices, values))()
    assert (len(tree.levels), tree.levels[-1].sum(), tree.max_priority) == (3, 10, 4)
    sampled_indices, counts = np.unique(
        jax.jit(tree.sample, static_argnums=1)(KEY, 20_000), return_counts=True
    )
    assert sampled_indices.tolist() == [3, 40, 1500, 1999]
    np.testing.assert_allclose(counts / 20_000, [0.1, 0.2, 0.3, 0.4], atol=0.015)
