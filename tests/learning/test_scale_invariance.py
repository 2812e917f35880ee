"""Model-free agents learn despite outliers, reward offsets and placeholder action bounds."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import plywise

pytestmark = pytest.mark.slow


class TargetEnv(gymnasium.Env):
    """Rewards `offset` minus the distance of the action from the observation, which is in +-0.5.

    `outliers` maps indices of steps, counted over all instances, to a reward and an observation.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, step_counter, outliers, offset=0.0, bound=1.0):
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.step_counter, self.outliers, self.offset = step_counter, outliers, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.step_count = self.np_random.uniform(-0.5, 0.5), 0
        return np.float32([self.target]), {}

    def step(self, action):
        reward = self.offset - abs(float(action[0]) - self.target)
        self.target, self.step_count = self.np_random.uniform(-0.5, 0.5), self.step_count + 1
        reward, observation = self.outliers.get(next(self.step_counter), (reward, self.target))
        return np.float32([observation]), reward, False, self.step_count == 10, {}


def measure_action_error(algorithm, options, outliers, **env_kwargs):
    """Returns the mean error of the trained policy. The constant action 0 has error 0.24."""
    counter = itertools.count()
    run = plywise.train(
        algorithm,
        lambda: TargetEnv(counter, outliers, **env_kwargs),
        **options | {"eval_episodes": 0},
    )
    return np.mean([abs(run.policy.act(np.float32([x]))[0] - x) for x in (-0.4, -0.2, 0, 0.2, 0.4)])


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", {"steps": 12_000, "rollout_steps": 32, "batch_size": 64}),
        ("td3", {"steps": 3000, "warmup_steps": 500, "hidden_sizes": [32, 32], "batch_size": 64}),
        ("flash-sac", {"steps": 6000, "warmup_steps": 500, "hidden_sizes": [32], "batch_size": 64}),
    ],
)
def test_outliers_and_a_reward_offset_do_not_stop_learning(algorithm, options):
    outliers = {0: (1e30, 1e6), 700: (-1e6, -1e30)}
    assert measure_action_error(algorithm, options | {"discount": 0.9}, outliers, offset=1e4) < 0.1


def test_ppo_learns_inside_placeholder_action_bounds():
    assert measure_action_error("ppo", {"steps": 20_000}, {}, bound=100) < 0.1
