"""Collects from a vector environment that spends a step on each reset, and omits those steps."""

import itertools
import math

import jax
from jaxtyping import PyTree

from plywise.collectors.base import (
    CollectionInterrupted,
    Collector,
    StepCounters,
    TruncatedEpisodes,
)
from plywise.collectors.episode_queue import EpisodeQueue
from plywise.core.pytree import Arrays
from plywise.core.timestep import Transition

MAX_QUEUE_BYTES = 2**29
MIN_LAG_LIMIT, MAX_LAG_LIMIT = 16, 1024
"""The range of the maximum lag in steps, within which `MAX_QUEUE_BYTES` determines it."""
CHUNKS_PER_ROLLOUT = 32
"""Steps are collected in chunks, which is faster. An unread remainder adds to the lag."""


def get_chunk_steps(rollout_steps: int) -> int:
    """Returns the `rollout_steps` of the collector that a `QueuedCollector` wraps."""
    return max(1, rollout_steps // CHUNKS_PER_ROLLOUT)


class QueuedCollector:
    """Passes the steps of `step_collector` through an `EpisodeQueue`.

    Each transition keeps the action and extras that the behaviour policy gave it.
    """

    def __init__(self, step_collector: Collector, rollout_steps: int):
        """`step_collector` collects a chunk of steps per call, and includes the reset steps."""
        self._step_collector, self._rollout_steps = step_collector, rollout_steps
        step_spec = step_collector.trajectory_spec
        self._chunk_steps = step_spec.reward.shape[0]
        steps_per_row = step_collector.steps_per_iteration // self._chunk_steps
        self.steps_per_iteration = steps_per_row * rollout_steps
        self.trajectory_spec = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((rollout_steps, *leaf.shape[1:]), leaf.dtype),
            step_spec,
        )
        chunk_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(step_spec))
        max_lag = MAX_QUEUE_BYTES * self._chunk_steps // chunk_bytes
        self._max_lag = min(max(max_lag, MIN_LAG_LIMIT), MAX_LAG_LIMIT)

    def start_collection(self, seed: int) -> None:
        self._step_collector.start_collection(seed)
        self._clear_queue(seed)

    def _clear_queue(self, seed: int) -> None:
        self._seed, self._queue = seed, EpisodeQueue(self.trajectory_spec.reward.shape[1])
        self._column_state: Arrays = {}
        """The stored arrays that describe the columns, which replace those of the instances."""
        self._initial_state = self._step_collector.get_state_dict()

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        if self._queue.lag >= self._max_lag + self._chunk_steps:
            truncated_episodes = self.load_state_dict(self._seed, self.get_state_dict())
            reason = (
                "one lasted so much longer than the others that its transitions lagged over "
                f"{self._max_lag:,} steps behind the environment; add a time limit, or use the "
                "autoreset mode SAME_STEP or DISABLED"
            )
            raise CollectionInterrupted(
                truncated_episodes and truncated_episodes._replace(reason=reason)
            )
        # Reserving two steps per transition gives each step its own PRNG key.
        chunk_indices = itertools.count(
            counters.iterations * math.ceil(2 * self._rollout_steps / self._chunk_steps)
        )

        def collect_chunk() -> Transition:
            chunk_counters = counters._replace(iterations=next(chunk_indices))
            return self._step_collector.collect_trajectory(policy, chunk_counters)

        trajectory = self._queue.read_trajectory(self._rollout_steps, collect_chunk)
        self._column_state = {
            "collector/length": self._queue.episode_lengths.copy(),
            "collector/observation": trajectory.next_observation[-1],
            "collector/action_mask": trajectory.next_action_mask[-1],
        }
        return trajectory

    def get_state_dict(self) -> Arrays:
        """Omits the queue: resuming truncates each column's episode after its last transition."""
        return self._initial_state | self._column_state

    def load_state_dict(self, seed: int, checkpoint: Arrays) -> TruncatedEpisodes | None:
        truncated_episodes = self._step_collector.load_state_dict(seed, checkpoint)
        self._clear_queue(seed)
        return truncated_episodes
