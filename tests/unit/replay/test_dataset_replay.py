"""Packing and sampling of a fixed dataset."""

import jax
import numpy as np
from offline_datasets import make_episodes

from plywise.core.agent import Sampling
from plywise.replay import dataset_replay
from plywise.replay.dataset_replay import DatasetSampler, DatasetSubset

DATASET = make_episodes(([1, 2], "truncated"), ([3, 4, 5], "terminated"), ([6], "truncated"))


def test_each_observation_is_stored_once_and_a_truncation_adds_a_row():
    rows, _, slots = dataset_replay.pack_dataset(DATASET)
    assert slots.tolist() == [0, 1, 3, 4, 5, 6]
    assert rows.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 7, 8]


def test_trajectory_reproduces_the_dataset():
    rows, layout, slots = dataset_replay.pack_dataset(DATASET)
    storage = dataset_replay.make_dataset_storage(rows)
    trajectory = jax.jit(dataset_replay.read_trajectory)(layout, storage, slots)
    for name in ("observation", "action", "reward", "terminated", "truncated"):
        np.testing.assert_array_equal(getattr(trajectory, name)[:, 0], getattr(DATASET, name))
    is_bootstrapped = ~DATASET.terminated
    np.testing.assert_array_equal(
        trajectory.next_observation[is_bootstrapped, 0], DATASET.next_observation[is_bootstrapped]
    )


def test_windows_start_only_in_the_subset_and_end_with_their_episode():
    rows, layout, slots = dataset_replay.pack_dataset(DATASET)
    subset = DatasetSubset(dataset_replay.make_dataset_storage(rows), slots[[0, 1, 3, 5]])
    sampler = DatasetSampler(layout, Sampling(8, batch_size=64, window=4))
    windows, _ = jax.device_get(jax.jit(sampler.sample)(subset, jax.random.key(0)))
    samples = set(zip(windows.rows.reward[:, 0], windows.steps, windows.terminal, strict=True))
    assert samples == {(1, 2, False), (2, 1, False), (4, 2, True), (6, 1, False)}
