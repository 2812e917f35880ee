"""A replay sequence with known values, for MuZero's hand-computed tests."""

import jax.numpy as jnp

from plywise.agents.tree_search.targets import SearchResult
from plywise.replay.windows import ReplayRecord, Windows


def make_window(steps=5, end_type=None, random_action_steps=(), weight=1.0):
    """Row i has observation i, reward 2 ** i, search value 100 i and action i % 2."""
    row_index = jnp.arange(6)[None]
    rows = ReplayRecord(
        observation=jnp.float32(row_index)[..., None],
        action=row_index % 2,
        extras=SearchResult(
            jnp.stack([row_index / 10, 1 - row_index / 10], -1),
            100.0 * row_index,
            jnp.isin(row_index, jnp.int32(random_action_steps)),
        ),
        action_mask=jnp.ones((1, 6, 2), bool),
        reward=2.0**row_index,
        terminated=(row_index == steps - 1) & (end_type == "terminated"),
        final=(row_index == steps) & (end_type == "truncated"),
    )
    return Windows(
        rows, jnp.array([steps]), jnp.array([end_type == "terminated"]), None, jnp.float32([weight])
    )
