"""The `VectorEnv` contract, which host and JAX environments both satisfy."""

import jax
import numpy as np
import pytest

from plywise.collectors.action_log import ActionLog
from plywise.core.timestep import UNKNOWN_CHECKSUM
from plywise.envs.factory import EnvFactory

PUSH_LEFT = np.zeros(3, np.int32)


@pytest.fixture(scope="module", params=["CartPole-v1", "gymnax/CartPole-v1"])
def vector_env(request):
    if request.param.startswith("gymnax/"):
        pytest.importorskip("gymnax")
    with EnvFactory(request.param, {}) as env_factory:
        yield env_factory.make_vector_env(3)


def test_reset_changes_only_the_given_instances(vector_env):
    initial_time_step = vector_env.reset([1, 2, 3])
    step_output = vector_env.step(PUSH_LEFT)
    time_step = vector_env.reset([1], [2])
    np.testing.assert_array_equal(time_step.observation[:2], step_output.observation[:2])
    np.testing.assert_array_equal(time_step.observation[2], initial_time_step.observation[0])
    assert time_step.rewards.tolist() == [[1], [1], [0]]


def test_inactive_instance_continues_from_its_unchanged_state(vector_env):
    initial_time_step = vector_env.reset([7, 7, 7])
    first_time_step = vector_env.step(PUSH_LEFT, np.array([True, False, True]))
    second_time_step = vector_env.step(PUSH_LEFT)
    np.testing.assert_array_equal(first_time_step.observation[1], initial_time_step.observation[1])
    np.testing.assert_array_equal(second_time_step.observation[1], first_time_step.observation[0])


def test_step_returns_the_final_observation(vector_env):
    time_step, active_mask = vector_env.reset([1, 2, 3]), np.ones(3, bool)
    while active_mask.any():
        time_step = vector_env.step(PUSH_LEFT, active_mask)
        active_mask = ~time_step.terminated
    # An episode starts within 0.05 radians, and terminates beyond 12 degrees.
    assert (time_step.observation[:, 2] > np.radians(12)).all()
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(time_step))
    assert time_step.rewards.dtype == time_step.observation.dtype == np.float32


@pytest.mark.parametrize(
    ("changed_field", "value", "expected_mask"),
    [
        ("checksum", UNKNOWN_CHECKSUM, None),
        ("checksum", 5, [False, True, False]),
        ("observation", 5, [False, True, False]),
    ],
)
def test_action_log_replays_episodes_of_unequal_lengths(changed_field, value, expected_mask):
    generator = np.random.default_rng(0)
    with EnvFactory("CartPole-v1", {}) as env_factory:
        original_log, restored_log = (
            ActionLog(env_factory.make_vector_env(3), env_factory.first_env, 0, 3) for _ in range(2)
        )
        original_log.begin_episodes()
        for _ in range(50):
            time_step = original_log.step(generator.integers(2, size=3))
            original_log.begin_next_episodes(np.flatnonzero(time_step.terminated).tolist())
        arrays = jax.tree.map(np.copy, original_log.to_arrays(original_log.get_snapshot()))
        arrays[changed_field][1] = value
        truncated_episodes = restored_log.restore_episodes(arrays)
    assert len(set(arrays["length"])) == 3 and min(arrays["length"]) > 0
    assert (truncated_episodes and truncated_episodes.env_mask.tolist()) == expected_mask
    is_equal = (restored_log.time_step.observation == original_log.time_step.observation).all(1)
    assert is_equal.tolist() == [True, expected_mask is None, True]
