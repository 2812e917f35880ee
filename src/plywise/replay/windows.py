"""Reads consecutive rows from storage, and finds the episode boundaries among them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from plywise.core.agent import Sampling
from plywise.core.goal_functions import GoalQuery
from plywise.core.pytree import PackedLayout
from plywise.core.sharding import gather_rows
from plywise.core.types import NumpyOrJaxArray
from plywise.replay.ring_storage import RingStorage


class ReplayRecord[Leaf: NumpyOrJaxArray = Array](NamedTuple):
    """The unpacked fields of replay buffer rows."""

    observation: PyTree[Array]
    """An array, or None while the other fields are being packed."""
    action: Leaf
    extras: PyTree[Array]
    reward: Leaf
    terminated: Leaf
    final: Leaf
    """True where the row contains only the final observation of an episode."""
    action_mask: PyTree[Array] = None
    shares: PyTree[Array] = None
    """Per-agent rewards, as in `TimeStep.shares`."""


class PackedRecords[Leaf: NumpyOrJaxArray = Array](NamedTuple):
    observations: Leaf
    """The newest frame of each observation, in its own dtype."""
    packed_fields: Leaf
    """[..., columns], in float32: the other fields of each `ReplayRecord`."""


type RecordStorage = RingStorage[PackedRecords]
"""One ring per environment instance."""


class Windows(NamedTuple):
    """A batch of sequences sampled from the replay buffer."""

    rows: ReplayRecord
    """Leading axes [batch, history + window]. Rows after window index `steps` are undefined."""
    steps: Int[Array, " batch"]
    """The number of transitions in the window that are complete and in one episode. May be 0."""
    terminal: Bool[Array, " batch"]
    """Whether those transitions end in termination. If not, row `steps` has the next observation.
    """
    same_episode: PyTree[Array] = None
    """[batch, history]: whether each history row belongs to the window's episode."""
    weight: PyTree[Array] = None
    """[batch]: the importance-sampling weight of each window in the loss."""
    goal_query: GoalQuery[Array] | None = None
    """The rewards that hindsight relabelling has yet to compute. It is None in `learn`."""


class WindowStarts(NamedTuple):
    """Locates the first row of each window in storage."""

    env_index: Int[Array, " batch"]
    age: Int[Array, " batch"]

    def count_older_rows(self, storage: RecordStorage) -> Int[Array, " batch"]:
        return storage.size[self.env_index] - 1 - self.age


def read_windows(
    storage: RecordStorage, starts: WindowStarts, layout: PackedLayout, sampling: Sampling
) -> Windows:
    """Returns the unweighted windows at `starts`, each of which ends with its episode."""
    window, history, age = sampling.window, sampling.history, starts.age[:, None]
    offsets = jnp.arange(-history, window)[None]
    slots = storage.get_slots(starts.env_index[:, None], age - offsets)
    observations, packed_fields = (
        gather_rows(x, slots[:, : history + row_count])
        for x, row_count in zip(storage.rows, (sampling.observed or window, window), strict=True)
    )
    rows: ReplayRecord = layout.unpack_tree(packed_fields)._replace(observation=observations)

    history_offsets, window_offsets = offsets[:, :history], offsets[:, history:]
    last_offset = jnp.minimum(age, window - 1)
    bootstrap_offset = jnp.where(
        rows.final[:, history:], jnp.minimum(window_offsets, last_offset), last_offset
    ).min(1)
    terminal_offset = jnp.where(rows.terminated[:, history:], window_offsets, window).min(1)
    terminal = terminal_offset <= bootstrap_offset
    steps = jnp.where(terminal, terminal_offset + 1, bootstrap_offset)

    is_missing = -history_offsets > starts.count_older_rows(storage)[:, None]
    is_boundary = (rows.terminated | rows.final)[:, :history] | is_missing
    boundary_offsets = jnp.where(is_boundary, history_offsets, -history - 1)
    same_episode = history_offsets > boundary_offsets.max(1, keepdims=True, initial=-history - 1)
    return Windows(rows, steps, terminal, same_episode)
