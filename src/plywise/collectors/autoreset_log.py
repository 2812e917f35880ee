"""Tracks the episodes of a vector environment that resets its instances by itself."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.collectors.action_log import ActionLog
from plywise.collectors.base import TruncatedEpisodes
from plywise.core.pytree import Arrays
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment


class AutoresetLog(ActionLog):
    """An `ActionLog` that seeds only the first reset, so it counts steps and logs no actions.

    A step takes no Python loop over the instances.
    """

    vector_env: GymnasiumVectorEnvironment

    def __init__(self, vector_env: GymnasiumVectorEnvironment, seed: int):
        super().__init__(vector_env, vector_env, seed, vector_env.num_envs)
        self._records_actions = False

    def begin_episodes(self, indices: Sequence[int] | None = None) -> None:
        super().begin_episodes(indices)
        self._awaits_reset_step = np.zeros(self.vector_env.num_envs, bool)

    def begin_next_episodes(self, indices: Sequence[int]) -> None:
        self.time_step = self.vector_env.begin_next_episodes()

    def step(self, actions: NDArray, active_mask: NDArray[np.bool_] | None = None) -> TimeStep:
        self.time_step = time_step = self.vector_env.step(actions, active_mask)
        is_done = time_step.terminated | time_step.truncated
        self._lengths = np.where(is_done | self._awaits_reset_step, 0, np.add(self._lengths, 1))
        if self.vector_env.has_reset_steps:
            self._awaits_reset_step = is_done
        return time_step

    def restore_episodes(self, arrays: Arrays) -> TruncatedEpisodes | None:
        # Every instance gets a new seed, because the stored one began a sequence of episodes.
        truncated_episodes = super().restore_episodes(arrays | {"episode": arrays["episode"] + 1})
        return truncated_episodes and truncated_episodes._replace(
            reason="this vector environment seeds its own episodes, so they cannot be replayed"
        )
