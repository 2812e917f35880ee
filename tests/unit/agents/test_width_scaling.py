"""The learned features and the input and reward scales of pi-IW."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import PiIW
from plywise.agents.width.agent import SearchTargets
from plywise.core import pytree
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.windows import ReplayRecord, Windows
from plywise.storage.migrations import migrate_arrays

KEY = jax.random.key(0)


def make_spec(observation_space, action_count=2):
    return Spec(observation_space=observation_space, action_space=spaces.Discrete(action_count))


def init_state(agent):
    policy = agent.init_policy(KEY)
    return AgentState(policy, agent.init_learner(policy, KEY))


def observe_step(agent, state, observations, rewards):
    trajectory = Transition(*[None] * 10)._replace(
        observation=observations[None], reward=rewards[None], terminated=rewards[None] > jnp.inf
    )
    return agent.observe(state, trajectory)


def make_windows(observations, policy_targets, rewards):
    """Returns one-step episodes."""
    zeros = jnp.zeros((len(rewards), 1))
    rows = ReplayRecord(
        observation=observations[:, None],
        action=zeros.astype(int),
        extras=SearchTargets(policy_targets[:, None], zeros),
        reward=rewards[:, None],
        terminated=zeros == 0,
        final=zeros != 0,
        action_mask=policy_targets[:, None] >= 0,
    )
    return Windows(rows, jnp.ones(len(rewards), int), jnp.ones(len(rewards), bool))


def count_varying_features(**options):
    """Trains without rewards on a moving pixel, and returns the varying feature counts."""
    action_count = 18
    spec = make_spec(spaces.Box(0, 255, (12, 12, 1), np.uint8), action_count)
    agent = PiIW(**options).build(spec)
    images = np.zeros((16, 144), np.uint8)
    images[np.arange(16), 48 + np.arange(16) % 8] = 255
    rewards = jnp.zeros(16)

    def run_update(state, key):
        # All actions tie, so the targets are uniform up to rounding errors.
        targets = (1 + 2e-7 * jax.random.normal(key, (16, action_count))) / action_count
        update_output = agent.learn(state, make_windows(images, targets, rewards), key)
        return update_output.state, update_output.metrics["learner/varying_features"]

    @jax.jit
    def train_agent():
        state = observe_step(agent, init_state(agent), jnp.asarray(images), rewards)
        return jax.lax.scan(run_update, state, jax.random.split(KEY, 60))[1]

    return train_agent()


@pytest.mark.slow
def test_features_do_not_collapse_in_a_reward_free_phase():
    counts, control_counts = count_varying_features(), count_varying_features(adam_epsilon=1e-8)
    assert counts[-1] >= counts[0] - 1 > 200
    assert control_counts[-1] < 0.5 * control_counts[0]


@pytest.mark.parametrize("value_head", ["scalar", "categorical"])
def test_value_predictions_are_preserved_under_an_outlier_and_a_larger_reward(value_head):
    agent = PiIW(hidden_sizes=[8], value_head=value_head, learning_rate=0.03).build(
        make_spec(spaces.Box(-1, 1, (1,)))
    )
    observations = jnp.float32([[-1], [1]])

    def run_iteration(state, rewards):
        state = observe_step(agent, state, observations, rewards)
        values_after_observe = agent.get_activations(state.policy, observations)["value"]
        windows = make_windows(observations, jnp.full((2, 2), 0.5), rewards)
        state = agent.learn(state, windows, KEY).state
        return state, (
            values_after_observe,
            agent.get_activations(state.policy, observations)["value"],
        )

    rewards = np.tile(np.float32([1, -1]), (800, 1))
    rewards[100, 0], rewards[400:, 0] = 1e6, 1000
    train_agent = jax.jit(lambda: jax.lax.scan(run_iteration, init_state(agent), rewards)[1])
    values_after_observe, values_after_learn = train_agent()
    np.testing.assert_allclose(values_after_observe[400], [1, -1], atol=0.1)
    np.testing.assert_allclose(
        values_after_observe[400:], values_after_learn[399:-1], rtol=1e-3, atol=1e-2
    )
    np.testing.assert_allclose(values_after_learn[-50:].mean(0), [1000, -1], atol=20)


def test_table_entries_are_scaled_separately_and_migrated_policies_keep_a_shared_scale():
    spec = make_spec(spaces.Box(-np.inf, np.inf, (32, 32)))
    agent = PiIW(hidden_sizes=[8]).build(spec)
    tables = np.zeros((2, 32, 32), np.float32)
    tables[:, :, 0], tables[:, :, 1] = 1e4, [[-0.01], [0.01]]
    rows = jnp.asarray(tables.reshape(2, -1))
    policy = jax.jit(lambda: observe_step(agent, init_state(agent), rows, jnp.zeros(2)).policy)()
    arrays = pytree.flatten_to_arrays("policy", policy)
    stored_arrays = {name.replace("sample_count", "seen"): x for name, x in arrays.items()}
    templates = {"policy/statistics": policy.statistics}
    migrated_arrays = arrays | migrate_arrays(stored_arrays, {"format": 1}, {}, spec, templates)
    compute_response = jax.jit(lambda x: agent.get_activations(x, rows)["convolution_1"].max())
    response = float(compute_response(policy))
    assert response > 0.1
    # Format 1 divided by a quarter of the largest mean, and not by the entry's own 4 * 0.01.
    migrated_response = compute_response(
        pytree.unflatten_from_arrays("policy", migrated_arrays, policy)
    )
    assert migrated_response == pytest.approx(response * 0.04 / 2500, rel=1e-3)
