"""The `VectorEnv` that runs complete episodes in some instances of a `BatchedEnvironment`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import BatchedEnvironment
from plywise.core.timestep import TimeStep


class InstanceSubset:
    """Exposes `size` consecutive instances of `env`, which wrap around at its end.

    The other instances, and those outside `active_mask`, may be unable to pause. They take
    placeholder actions, and their results are discarded.
    """

    first_index: int | None = None
    """The first exposed instance from the next reset on. If None, its first seed selects one."""

    def __init__(self, env: BatchedEnvironment, size: int):
        assert size <= env.num_envs
        self.env, self.indices = env, np.arange(size)
        """The instances of `env` that run the current episodes."""

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        assert indices is None, "the instances of a batched environment start episodes together"
        num_envs = self.env.num_envs
        first_index = seeds[0] if self.first_index is None else self.first_index
        self.indices = (first_index + np.arange(len(self.indices))) % num_envs
        all_seeds = (seeds[0] + 1 + np.arange(num_envs)) % 2**31
        all_seeds[self.indices] = seeds
        self._time_step = self._select_rows(self.env.reset(all_seeds.tolist()))
        return self._time_step

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        num_envs, indices = self.env.num_envs, self.indices
        all_actions = np.zeros((num_envs, *actions.shape[1:]), actions.dtype)
        is_active = np.zeros(num_envs, bool)
        all_actions[indices] = actions
        is_active[indices] = True if active_mask is None else active_mask
        if raw_actions:
            actions_by_index = dict(zip(indices.tolist(), raw_actions, strict=True))
            raw_actions = [actions_by_index.get(index) for index in range(num_envs)]
        time_step = self._select_rows(self.env.step(all_actions, is_active, raw_actions))
        if (is_inactive := ~is_active[indices]).any():
            for field, previous_field in zip(time_step, self._time_step, strict=True):
                if field is not None:
                    field[is_inactive] = previous_field[is_inactive]
        self._time_step = time_step
        return time_step

    def _select_rows(self, time_step: TimeStep) -> TimeStep:
        return TimeStep(*(None if field is None else field[self.indices] for field in time_step))

    def get_states(self) -> list[object]:
        return []

    def get_raw_observation(self) -> object:
        return self.env.get_raw_observation(int(self.indices[0]))
