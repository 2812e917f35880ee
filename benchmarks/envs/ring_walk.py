"""An environment with configurable observation size and episode length, and cheap steps."""

import gymnasium
import numpy as np
from gymnasium import spaces

STATE_COUNT = 101


class RingWalk(gymnasium.Env):
    """A walk on a cycle of `STATE_COUNT` states, with reward 1 in state 0."""

    action_space = spaces.Discrete(3)

    def __init__(self, size=50, length=20):
        self.observation_space = spaces.Box(-1, 1, (size,))
        self._observations = (
            np.random.default_rng(0).uniform(-1, 1, (STATE_COUNT, size)).astype(np.float32)
        )
        self._length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state_index, self._step_count = int(self.np_random.integers(STATE_COUNT)), 0
        return self._observations[self._state_index], {}

    def step(self, action):
        self._state_index, self._step_count = (
            (self._state_index + action - 1) % STATE_COUNT,
            self._step_count + 1,
        )
        reward = float(self._state_index == 0)
        return (
            self._observations[self._state_index],
            reward,
            False,
            self._step_count >= self._length,
            {},
        )

    def clone_state(self):
        return self._state_index, self._step_count

    def restore_state(self, state):
        self._state_index, self._step_count = state
