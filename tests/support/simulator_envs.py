"""Deterministic environments whose state a planner can restore."""

import threading

import gymnasium
import numpy as np
from gymnasium import spaces


class LineWalkEnv(gymnasium.Env):
    """Moves left or right on a line. It stores its position in one array, which it overwrites."""

    observation_space = spaces.Box(-99, 99, (1,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self):
        self.position = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = 0
        return self.position, {}

    def step(self, action):
        self.position += action
        return self.position, float(self.position[0] == 4), bool(self.position[0] == 4), False, {}


class CloneableLineWalkEnv(LineWalkEnv):
    """Holds a lock, so it can be restored only through `clone_state` and `restore_state`."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def clone_state(self):
        return self.position.item()

    def restore_state(self, state):
        self.position[:] = state
