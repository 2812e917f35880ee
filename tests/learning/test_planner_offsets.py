"""Each planner learns rewards of 10,000 +- 1."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import SMALL_MUZERO

import plywise

pytestmark = pytest.mark.slow


class OffsetRewardEnv(gymnasium.Env):
    """The observation alternates, and the action that equals it has the larger reward."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return np.float32([0]), {}

    def step(self, action):
        reward = 10_001.0 if action == self.step_index % 2 else 9_999.0
        self.step_index += 1
        return np.float32([self.step_index % 2]), reward, False, self.step_index == 8, {}


SEARCH_OPTIONS = {"hidden_sizes": [16], "simulations": 4, "batch_size": 16, "num_envs": 2}
SEARCH_OPTIONS |= {"warmup_steps": 200, "updates_per_step": 0.1, "steps": 3000, "simulator": True}
OPTIONS = {
    "muzero": SMALL_MUZERO | {"steps": 600},
    "alphazero": SEARCH_OPTIONS,
    "pi-iw": SEARCH_OPTIONS | {"learning_rate": 0.01},
}


@pytest.mark.parametrize("algorithm", OPTIONS)
def test_planner_learns_despite_a_reward_offset(algorithm):
    options = OPTIONS[algorithm] | {"eval_episodes": 0, "log_every": 1000}
    policy = plywise.load(plywise.train(algorithm, OffsetRewardEnv, **options), "latest")
    assert [policy.act([0.0]), policy.act([1.0])] == [0, 1]
