"""Curiosity on an environment without extrinsic reward."""

import gymnasium
import numpy as np
import pytest
from assertions import assert_same_run
from gymnasium import spaces

import plywise

pytestmark = pytest.mark.slow


class NoisyTvEnv(gymnasium.Env):
    """All rewards are 0. Action 1 yields unpredictable noise, and action 0 yields zeros."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(2), {}

    def step(self, action):
        self.step_count += 1
        return action * self.np_random.uniform(-1, 1, 2), 0.0, False, self.step_count == 8, {}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", {"rollout_steps": 16, "num_envs": 4}),
        ("sac", {"warmup_steps": 100, "batch_size": 32}),
    ],
)
def test_curiosity_maximises_prediction_error_and_returns_exclude_the_bonus(algorithm, options):
    options |= {"curiosity": True, "hidden_sizes": (16,), "discount": 0.5, "simulator": True}
    run = plywise.train(algorithm, NoisyTvEnv, steps=768, out="uninterrupted", **options)
    assert run.policy.act([0, 0]) == run.policy.act([0.5, -0.5]) == 1
    last_record = run.history[-1]
    assert (
        last_record["eval/mean_return"]
        == last_record["train/mean_return"]
        == last_record["reward/extrinsic"]
        == 0
    )
    assert last_record["reward/overall"] == last_record["reward/intrinsic"] > 0
    plywise.train(algorithm, NoisyTvEnv, steps=384, out="resumed", **options)
    assert_same_run(
        "uninterrupted", plywise.resume("resumed", env=NoisyTvEnv, steps=768), compare_metrics=False
    )
