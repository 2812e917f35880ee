"""The action log of Atari emulators in training, which spans several episodes.

An episode may begin after a lost life, or with an unseeded reset, which costs a tenth of a seeded
one. Neither is a function of a seed, so resuming replays every action since the last seeded reset.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.collectors.action_log import ActionLog
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.atari_env import NO_SEED, AtariEnvironment

SEED_INTERVAL = 4096
"""The number of steps after which the next reset is seeded. It bounds the replay on resuming."""


class AtariActionLog(ActionLog):
    """An `ActionLog` whose episode indices count only the seeded resets."""

    vector_env: AtariEnvironment

    def step(self, actions: NDArray, active_mask: NDArray[np.bool_] | None = None) -> TimeStep:
        time_step = super().step(actions, active_mask)
        return time_step._replace(terminated=time_step.terminated | self.vector_env.is_life_lost)

    def _begin_unseeded_episodes(self, indices: Sequence[int]) -> Sequence[int]:
        seeded_indices: list[int] = []
        unseeded_indices: list[int] = []
        for index in indices:
            self._lengths[index] = 0
            if not self.vector_env.is_life_lost[index]:
                needs_seed = self._step_counts[index] >= SEED_INTERVAL
                (seeded_indices if needs_seed else unseeded_indices).append(index)
        if unseeded_indices:
            seeds = [NO_SEED] * len(unseeded_indices)
            self.time_step = self.vector_env.reset(seeds, unseeded_indices)
            self._update_checksums(self.time_step, unseeded_indices)
        return seeded_indices
