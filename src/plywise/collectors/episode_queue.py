"""Removes the reset steps from the output of a vector environment with NEXT_STEP autoreset.

A reset step occupies only some instances, so removing it leaves the instances with different
numbers of transitions. Trajectories stay rectangular because their columns are not tied to
instances: a column reads one episode from start to end, and then the oldest episode that no column
has read. No transition is dropped or repeated, and each episode is contiguous within its column.

A column lags behind the environment by about one step per mean episode length that its current
episode has lasted, so the lag does not accumulate from one episode to the next.
"""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import NDArray

from plywise.core.timestep import Transition


class EpisodeQueue:
    """A ring buffer of environment steps, with one read position per column.

    A position is the flat index `step_index * num_envs + instance` of a transition.
    """

    def __init__(self, num_envs: int):
        self._num_envs, self._end = num_envs, 0
        """`_end` is the position after the last stored transition."""
        self._ring: Transition | None = None
        """The transition at each position modulo the capacity, [capacity, ...]."""
        self._positions = np.arange(num_envs)
        """The position of each column's next transition."""
        self._episode_starts = np.zeros(0, np.int64)
        """The positions of the first transitions of the unread episodes, oldest first."""
        self.episode_lengths = np.zeros(num_envs, np.int64)
        """The number of transitions that each column has read of its current episode."""

    def _find_oldest_position(self) -> int:
        return int(min([self._positions.min(), *self._episode_starts[:1]]))

    @property
    def lag(self) -> int:
        """The number of environment steps since the oldest unread transition."""
        return max(0, (self._end - 1 - self._find_oldest_position()) // self._num_envs + 1)

    def read_trajectory(
        self, step_count: int, collect_steps: Callable[[], Transition[NDArray]]
    ) -> Transition[NDArray]:
        """Returns the next `step_count` transitions of each column, [step_count, num_envs, ...].

        `collect_steps` returns further environment steps, the same number on each call. One
        transition per column takes at most two steps.
        """
        oldest_position = self._find_oldest_position()
        positions = np.empty((step_count, self._num_envs), np.int64)
        for step_index in range(step_count):
            while self._positions.max() >= self._end:
                self._add_steps(collect_steps(), oldest_position)
            positions[step_index] = self._positions
            self._advance_columns()
        assert self._ring is not None
        slots = positions % len(self._ring.reward)
        return jax.tree.map(lambda leaf: leaf.take(slots, axis=0), self._ring)

    def _advance_columns(self) -> None:
        assert self._ring is not None
        slots = self._positions % len(self._ring.reward)
        (columns,) = (self._ring.terminated[slots] | self._ring.truncated[slots]).nonzero()
        self._positions += self._num_envs
        self.episode_lengths += 1
        if count := len(columns):
            self._positions[columns], self.episode_lengths[columns] = (
                self._episode_starts[:count],
                0,
            )
            self._episode_starts = self._episode_starts[count:]

    def _add_steps(self, steps: Transition[NDArray], oldest_position: int) -> None:
        """Appends `steps`, and keeps the transitions from `oldest_position` on."""
        count = steps.reward.size
        rows = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), steps)
        if self._ring is None:
            self._ring = jax.tree.map(np.array, rows)
        while self._end + count - oldest_position > len(self._ring.reward):
            # Two copies hold each transition at its position modulo the doubled capacity.
            self._ring = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf]), self._ring)
        start = self._end % len(self._ring.reward)
        for ring_leaf, leaf in zip(*map(jax.tree.leaves, (self._ring, rows)), strict=True):
            ring_leaf[start : start + count] = leaf
        # The step after an episode's end resets its instance, and the next one starts an episode.
        (end_indices,) = (rows.terminated | rows.truncated).nonzero()
        starts = self._end + end_indices + 2 * self._num_envs
        self._episode_starts = np.concatenate([self._episode_starts, starts])
        self._end += count
