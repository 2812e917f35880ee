"""Samplers, which select rows at random from storage."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from plywise.core.agent import Sampling
from plywise.core.devices import prevent_fusion
from plywise.core.pytree import PackedLayout
from plywise.replay.episode_index import EpisodeIndex
from plywise.replay.goal_termination import RewardMaxima
from plywise.replay.ring_storage import RingStorage
from plywise.replay.sum_tree import SumTree
from plywise.replay.windows import RecordStorage, Windows, WindowStarts, read_windows

MIN_RECENCY_WEIGHT = 0.1
MAX_LINEAR_SEARCH_RINGS = 32
"""With more rings, a binary search finds the ring of a row faster than a comparison with each."""


class ReplayState(NamedTuple):
    storage: RecordStorage
    priorities: SumTree | None
    episodes: EpisodeIndex | None = None
    """None unless goals are relabelled, like `reward_maxima`."""
    reward_maxima: RewardMaxima | None = None


type Sampler = Callable[
    [ReplayState, PRNGKeyArray, PackedLayout, Sampling], tuple[Windows, WindowStarts]
]


def sample_slots(
    storage: RingStorage[Array], key: PRNGKeyArray, count: int
) -> Int[Array, " count"]:
    """Returns `count` filled slots of a single ring, sampled uniformly with replacement."""
    return jax.random.randint(key, (count,), 0, storage.size)


def _search_sorted(boundaries: Array, values: Array, side: Literal["left", "right"]) -> Array:
    method = "compare_all" if len(boundaries) <= MAX_LINEAR_SEARCH_RINGS else "scan"
    return jnp.searchsorted(boundaries, values, side=side, method=method)


def sample_uniform_windows(
    replay: ReplayState, key: PRNGKeyArray, layout: PackedLayout, sampling: Sampling
) -> tuple[Windows, WindowStarts]:
    """Starts a window at every row with equal probability, even if the rings differ in size."""
    cumulative_sizes = jnp.cumsum(replay.storage.size)
    flat_index = jax.random.randint(key, (sampling.batch_size,), 0, cumulative_sizes[-1])
    env_index = _search_sorted(cumulative_sizes, flat_index, "right")
    starts = WindowStarts(env_index, cumulative_sizes[env_index] - 1 - flat_index)
    windows = read_windows(replay.storage, starts, layout, sampling)
    return windows._replace(weight=jnp.ones(sampling.batch_size)), starts


def sample_recent_windows(
    replay: ReplayState, key: PRNGKeyArray, layout: PackedLayout, sampling: Sampling
) -> tuple[Windows, WindowStarts]:
    """Starts windows with weight max(`MIN_RECENCY_WEIGHT`, 1 - age / T), at the middle of a row.

    T is `recency_rows` divided among the rings. The weight is a constant plus a triangle, whose
    cumulative distribution is inverted in closed form, so no array depends on the capacity.
    """
    sizes, floor = replay.storage.size, MIN_RECENCY_WEIGHT
    decay_rows = sampling.recency_rows / len(sizes)
    peak = 1 - floor
    triangle_rows = jnp.minimum(sizes, peak * decay_rows)
    triangle_masses = triangle_rows * (peak - triangle_rows / (2 * decay_rows))
    cumulative_masses = jnp.cumsum(jnp.concatenate([floor * sizes, triangle_masses]))
    uniforms = prevent_fusion(jax.random.uniform(key, (2, sampling.batch_size)))
    # With 1 - u in (0, 1], a component without mass is never selected.
    component = _search_sorted(cumulative_masses, (1 - uniforms[0]) * cumulative_masses[-1], "left")
    env_index = component % len(sizes)
    mass = uniforms[1] * triangle_masses[env_index]
    triangle_age = 2 * mass / (peak + jnp.sqrt((peak**2 - 2 * mass / decay_rows).clip(0)))
    age = jnp.where(component < len(sizes), uniforms[1] * sizes[env_index], triangle_age)
    starts = WindowStarts(env_index, age.astype(jnp.int32).clip(0, sizes[env_index] - 1))
    windows = read_windows(replay.storage, starts, layout, sampling)
    return windows._replace(weight=jnp.ones(sampling.batch_size)), starts


def sample_prioritised_windows(
    replay: ReplayState, key: PRNGKeyArray, layout: PackedLayout, sampling: Sampling
) -> tuple[Windows, WindowStarts]:
    """Samples in proportion to priority p, with weights p ** -beta scaled to a mean of 1."""
    storage, priorities = replay.storage, replay.priorities
    assert priorities is not None
    slots = priorities.sample(key, sampling.batch_size)
    weight = priorities.get_priorities(slots) ** -sampling.priority_correction
    starts = WindowStarts(*storage.locate_slots(slots))
    windows = read_windows(storage, starts, layout, sampling)
    return windows._replace(weight=weight / weight.mean()), starts
