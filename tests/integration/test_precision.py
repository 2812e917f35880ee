"""The caller's `jax_enable_x64` changes no result."""

import jax
import jax.numpy as jnp
import pytest
from assertions import assert_same_run
from gymnasium import spaces
from probe_envs import SMALL_SAC, RandomWalkEnv

import plywise


class DriftEnv(plywise.JaxEnv):
    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)
    time_limit = 5

    def __init__(self, gain):
        self.gain = gain

    def reset(self, key):
        position = jax.random.uniform(key, (1,))
        return position, position

    def step(self, state, action, key):
        position = state + self.gain * action
        return position, position, position[0], False


@pytest.mark.parametrize("is_compiled", [False, True])
def test_training_under_x64_equals_training_without_it(is_compiled):
    def train_and_evaluate_policy(output_directory):
        # An array created by the caller has the caller's precision.
        gain = jnp.asarray(0.25, float)
        env = (lambda: DriftEnv(gain)) if is_compiled else RandomWalkEnv
        run = plywise.train("sac", env, steps=40, out=output_directory, **SMALL_SAC)
        return plywise.evaluate(run.policy, env, episodes=2).returns

    expected = train_and_evaluate_policy("32")
    with jax.enable_x64(True):
        assert train_and_evaluate_policy("64") == expected
        assert jnp.zeros(1).dtype == jnp.float64
    assert_same_run("32", "64")
