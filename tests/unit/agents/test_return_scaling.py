"""Return-based reward scaling, against hand-computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.agents.components.return_scaling import ReturnScaler


def observe_rewards(scaler, discount, rewards, truncated=False):
    """Returns the state after adding each iteration of `rewards`, [iterations, time, envs]."""

    def add_iteration(state, iteration):
        rewards, truncated = iteration
        terminated = jnp.zeros_like(truncated)
        statistics = state.rewards.update_statistics(rewards, terminated, discount)
        state = state._replace(rewards=statistics)
        return scaler.update_returns(state, rewards, terminated, truncated), None

    rewards = jnp.float32(rewards)
    iterations = rewards, jnp.broadcast_to(jnp.bool_(truncated), rewards.shape)
    return jax.lax.scan(add_iteration, scaler.init(), iterations)[0]


def test_returns_accumulate_per_instance_and_restart_with_each_episode():
    scaler = ReturnScaler("auto", 0.5)
    rewards = [[[2, -4], [2, 0]], [[2, 0], [0, 6]]]
    state = observe_rewards(scaler, 0.5, rewards, [[[0, 0], [1, 0]], [[0, 0], [0, 0]]])
    returns = [2, 3, 2, 1, -4, -2, -1, 5.5]
    assert state.returns.returns[:3].tolist() == [1, 5.5, 0]
    assert scaler.get_transform(state).scale == pytest.approx(np.std(returns))


def test_a_rare_return_and_a_td_target_beyond_the_support_set_the_scale():
    scaler = ReturnScaler("auto", 0.5)
    state = observe_rewards(scaler, 0.5, 10 * (np.arange(400) == 3).reshape(2, 200, 1))
    assert scaler.get_transform(state).scale == pytest.approx(10 / 5)
    for targets, expected in [([4.9, -1], 2), ([1, -6], 2 * 6 / 5)]:
        next_state = scaler.include_targets(state, jnp.float32(targets))
        assert scaler.get_transform(next_state).scale == pytest.approx(expected)


def test_an_offset_and_outliers_do_not_inflate_the_scale():
    scaler = ReturnScaler("auto", 0.9)
    rewards = np.random.default_rng(0).normal(size=(300, 4, 8))
    clean_scale = scaler.get_transform(observe_rewards(scaler, 0.9, rewards)).scale
    rewards += 1e4
    rewards[0, 0, 0], rewards[200, 0, 0] = 1e30, -1e9
    scale = scaler.get_transform(observe_rewards(scaler, 0.9, rewards)).scale
    # The second outlier is clipped to 80 standard deviations, the root of the sample count.
    assert clean_scale < scale < 20
