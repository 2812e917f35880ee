"""MuZero's value and reward heads at any scale, and its horizon under random transitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import MuZero
from plywise.agents.tree_search.targets import SearchResult
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.windows import ReplayRecord, Windows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_optimize_run_time")]

KEY = jax.random.key(0)
SPEC = Spec(observation_space=spaces.Box(-1, 1, (1,)), action_space=spaces.Discrete(2))
SIZES = {"hidden_sizes": (16,), "latent_size": 4, "unroll_steps": 2, "td_steps": 2}
SIZES |= {"reanalyse": 0, "consistency_weight": 0, "simulations": 4}
CATEGORICAL_OPTIONS = {"value_loss": "categorical", "reward_loss": "categorical"}
ITERATION_COUNT, BATCH_SIZE, WINDOW_LENGTH = 1500, 64, 5


def make_windows(observations, rewards, step_count):
    """Returns episodes that terminate after `step_count` steps of action 0."""
    shape = len(rewards), WINDOW_LENGTH
    rows = ReplayRecord(
        observation=jnp.broadcast_to(observations, shape)[..., None],
        action=jnp.zeros(shape, int),
        extras=SearchResult(jnp.full((*shape, 2), 0.5), jnp.zeros(shape), jnp.zeros(shape, bool)),
        reward=jnp.broadcast_to(rewards[:, None], shape),
        terminated=jnp.zeros(shape, bool).at[:, step_count - 1].set(True),
        final=jnp.zeros(shape, bool),
    )
    ones = jnp.ones(len(rewards))
    return Windows(rows, jnp.full(len(rewards), step_count), ones > 0, None, ones)


def observe_rewards(agent, state, observations, rewards):
    trajectory = Transition(*[None] * 10)._replace(
        observation=observations.reshape(1, -1, 1),
        reward=rewards[None],
        terminated=jnp.ones((1, len(rewards)), bool),
    )
    return agent.observe(state, trajectory)


def predict_in_environment_units(agent, policy):
    """Returns the values of the observations -1 and 1, and then the rewards of action 0."""
    weights = agent.layout.unflatten_parameters(policy.parameters)
    latent = weights.apply_representation(policy.statistics, jnp.float32([[-1], [1]]))
    _, output = weights.apply_dynamics(latent, jnp.float32([[1, 0], [1, 0]]))
    predictions = (
        agent.predict_policy_value(weights, latent)[1],
        agent.reward_support.decode_value(output),
    )
    # Every step terminates, so rewards have the same offset as values.
    offset = agent.get_offsets(policy).value_offset
    return jnp.concatenate(predictions) / agent.get_reward_scale(policy) + offset


@functools.cache
def compile_bandit_training(is_categorical):
    """Returns a function that trains on [iterations, observations] rewards of one-step episodes.

    Each update samples from all rewards observed so far, like a replay buffer. The function returns
    the predictions after each iteration's `observe`, and those after its `learn`.
    """
    agent = MuZero(**SIZES | (CATEGORICAL_OPTIONS if is_categorical else {})).build(SPEC)
    observations = jnp.float32([-1, 1])

    def train_agent(rewards):
        def run_iteration(state, iteration):
            state = observe_rewards(agent, state, observations, rewards[iteration])
            predictions = predict_in_environment_units(agent, state.policy)
            key, columns = jax.random.fold_in(KEY, iteration), jnp.arange(BATCH_SIZE) % 2
            sampled_rewards = rewards[
                jax.random.randint(key, (BATCH_SIZE,), 0, iteration + 1), columns
            ]
            state = agent.learn(
                state, make_windows(observations[columns, None], sampled_rewards, 1), key
            )[0]
            return state, (predictions, predict_in_environment_units(agent, state.policy))

        policy = agent.init_policy(KEY)
        state = AgentState(policy, agent.init_learner(policy, KEY))
        return jax.lax.scan(run_iteration, state, jnp.arange(len(rewards)))[1]

    return jax.jit(train_agent)


def assert_learns_means(rewards, expected, *, is_categorical=False, tolerance=0.1):
    _, predictions = compile_bandit_training(is_categorical)(np.float32(rewards))
    actual = np.mean(predictions[-200:], 0)
    np.testing.assert_allclose(actual, np.tile(expected, 2), rtol=tolerance)


def make_periodic_rewards(*periods):
    """Returns a reward of 1 once per period, for each observation."""
    return np.stack([np.arange(ITERATION_COUNT) % period == 0 for period in periods], 1) * 1.0


@pytest.mark.parametrize("is_categorical", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_mean_of_a_random_reward_is_learned_at_any_scale(scale, is_categorical):
    rewards, expected = scale * make_periodic_rewards(10, 2), [0.1 * scale, 0.5 * scale]
    assert_learns_means(rewards, expected, is_categorical=is_categorical)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_rewards_with_a_large_offset_are_resolved(is_categorical):
    rewards = np.tile([10_001, 9_999], (ITERATION_COUNT, 1))
    _, predictions = compile_bandit_training(is_categorical)(np.float32(rewards))
    np.testing.assert_allclose(predictions[-1] - 10_000, [1, -1] * 2, atol=0.1)


def test_values_far_below_the_largest_reward_are_learned():
    assert_learns_means(make_periodic_rewards(100, 25), [0.01, 0.04], tolerance=0.25)


@pytest.mark.parametrize("iteration", [0, 100])
def test_learning_recovers_from_one_reward_outlier(iteration):
    rewards = make_periodic_rewards(2, 4)
    rewards[iteration] = 1e6, 0
    assert_learns_means(rewards, [0.5, 0.25])


@pytest.mark.parametrize("is_categorical", [False, True])
def test_larger_reward_preserves_predictions_and_is_learned(is_categorical):
    rewards = np.tile([1.0, -1.0], (ITERATION_COUNT, 1))
    rewards[300:, 1] = 100
    values_after_observe, values_after_learn = compile_bandit_training(is_categorical)(
        np.float32(rewards)
    )
    np.testing.assert_allclose(values_after_observe[300], [1, -1, 1, -1], atol=0.1)
    np.testing.assert_allclose(
        values_after_observe[300:], values_after_learn[299:-1], rtol=1e-3, atol=1e-3
    )
    expected = np.tile([1, rewards[:-50, 1].mean()], 2)
    np.testing.assert_allclose(np.mean(values_after_learn[-100:], 0), expected, atol=2)


def test_reward_after_a_long_reward_free_phase_is_learned():
    rewards = np.zeros((ITERATION_COUNT, 2))
    rewards[1000:] = 1, -1
    _, predictions = compile_bandit_training(False)(np.float32(rewards))
    assert not predictions[999].any()
    np.testing.assert_allclose(np.mean(predictions[-50:], 0), [0.32, -0.32] * 2, atol=0.05)


def test_horizon_shrinks_only_under_random_transitions():
    agent = MuZero(**SIZES).build(SPEC)

    @jax.jit
    def train_agent(flip_probability):
        def run_update(state, key):
            flips = jax.random.bernoulli(key, flip_probability, (BATCH_SIZE, WINDOW_LENGTH))
            flips = flips.at[:, 0].set(jnp.arange(BATCH_SIZE) % 2 == 0)
            observations = jnp.cumprod(1.0 - 2 * flips, axis=1)
            windows = make_windows(observations, jnp.zeros(BATCH_SIZE), 3)
            return agent.learn(state, windows, key).state, None

        policy = agent.init_policy(KEY)
        state = AgentState(policy, agent.init_learner(policy, KEY))
        policy = jax.lax.scan(run_update, state, jax.random.split(KEY, 500))[0].policy
        rate = agent.get_random_action_rate(policy)
        return agent.get_horizon_fraction(policy), agent.get_td_steps(policy)[0], rate

    assert [x.tolist() for x in train_agent(1.0)] == [1, [2, 2, 2], pytest.approx(0.1)]
    assert [x.tolist() for x in train_agent(0.5)] == [0, [1, 0, 0], pytest.approx(0.25)]
