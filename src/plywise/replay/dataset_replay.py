"""Samples windows from a fixed dataset, which is stored as one full ring of replay buffer rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from plywise.core.agent import Sampling
from plywise.core.devices import prevent_fusion
from plywise.core.pytree import PackedLayout
from plywise.core.sharding import replicate_tree, shard_batch, shard_table
from plywise.core.timestep import Transition
from plywise.replay.ring_storage import RingStorage
from plywise.replay.windows import (
    PackedRecords,
    RecordStorage,
    ReplayRecord,
    Windows,
    WindowStarts,
    read_windows,
)


class PackedDataset(NamedTuple):
    rows: PackedRecords[NDArray]
    """Each observation is stored once, and a truncation adds a final row."""
    layout: PackedLayout
    slots: NDArray[np.int32]
    """The row of each transition."""


class DatasetSubset(NamedTuple):
    """The transitions at `slots` of `storage`, which several subsets may share."""

    storage: RecordStorage
    slots: Int[Array, " transitions"]


def pack_dataset(dataset: Transition[NDArray]) -> PackedDataset:
    """Packs `dataset`, [transitions, ...], in NumPy and without a temporary copy of it."""
    is_truncated = dataset.truncated
    slots = np.cumsum(is_truncated, dtype=np.int32)
    row_count = len(slots) + int(slots[-1])
    slots += np.arange(len(slots), dtype=np.int32) - is_truncated
    final_slots = slots[is_truncated] + 1

    observations = np.empty((row_count, dataset.observation.shape[1]), dataset.observation.dtype)
    observations[slots] = dataset.observation
    observations[final_slots] = dataset.next_observation[is_truncated]

    records: ReplayRecord[NDArray] = ReplayRecord(
        observation=None,
        action=dataset.action,
        extras=None,
        reward=dataset.reward,
        terminated=dataset.terminated,
        final=np.zeros_like(is_truncated),
        action_mask=dataset.action_mask,
    )
    layout = PackedLayout(records, batch_ndim=1)
    column_ranges = layout.get_column_ranges()
    fields = np.zeros((row_count, layout.width), np.float32)
    for columns, values in zip(*map(jax.tree.leaves, (column_ranges, records)), strict=True):
        fields[slots, slice(*columns)] = values.reshape(len(slots), columns[1] - columns[0])
    fields[final_slots, slice(*column_ranges.final)] = 1
    fields[final_slots, slice(*column_ranges.action_mask)] = dataset.next_action_mask[is_truncated]
    return PackedDataset(PackedRecords(observations, fields), layout, slots)


def make_dataset_storage(rows: PackedRecords[NDArray]) -> RecordStorage:
    """Copies the NumPy `rows` to the current devices."""
    counters = np.zeros(1, np.int32), np.full(1, len(rows.observations), np.int32)
    return RingStorage(
        jax.tree.map(lambda x: jax.device_put(shard_table(x)), rows),
        *replicate_tree(jax.device_put(counters)),
    )


class DatasetSampler(NamedTuple):
    """Pure functions on a `DatasetSubset`, with the signatures of those of `ReplayBuffer`."""

    layout: PackedLayout
    sampling: Sampling

    def read_windows(self, storage: RecordStorage, slots: Int[Array, " batch"]) -> Windows:
        starts = WindowStarts(jnp.zeros_like(slots), storage.slot_count - 1 - slots)
        windows = read_windows(storage, starts, self.layout, self.sampling)
        return windows._replace(weight=jnp.ones(len(slots)))

    def sample(
        self, subset: DatasetSubset, key: PRNGKeyArray
    ) -> tuple[Windows, Int[Array, " batch"]]:
        """Starts a window at each transition with equal probability, and never at a final row."""
        indices = jax.random.randint(key, (self.sampling.batch_size,), 0, len(subset.slots))
        slots = prevent_fusion(subset.slots[prevent_fusion(indices)])
        return shard_batch(self.read_windows(subset.storage, slots)), slots

    def write_back(self, subset: DatasetSubset, *_: PyTree) -> DatasetSubset:
        """Returns `subset`, because a dataset stores neither priorities nor extras."""
        return subset


def read_trajectory(
    layout: PackedLayout, storage: RecordStorage, slots: Int[Array, " transitions"]
) -> Transition:
    """Returns the transitions at `slots` as a trajectory, [transitions, 1, ...]."""
    sampler = DatasetSampler(layout, Sampling(storage.slot_count, len(slots), window=2))
    rows = sampler.read_windows(storage, slots).rows
    first_rows, next_rows = (jax.tree.map(lambda x, i=i: x[:, i, None], rows) for i in (0, 1))
    players = jnp.zeros((len(slots), 1), jnp.int32)
    return Transition(
        observation=first_rows.observation,
        action_mask=first_rows.action_mask,
        action=first_rows.action,
        extras=None,
        player=players,
        reward=first_rows.reward,
        terminated=first_rows.terminated,
        truncated=next_rows.final,
        next_observation=next_rows.observation,
        next_player=players,
        next_action_mask=next_rows.action_mask,
    )
