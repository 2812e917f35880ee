"""PPO's actor and critic as two tasks, against joint training with the same Optax optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from plywise import PPO
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition

KEY = jax.random.key(0)
SPEC = Spec(observation_space=spaces.Box(-9, 9, (3,)), action_space=spaces.Box(-1, 1, (2,)))


def run_update(step_count, **options):
    """Returns the initial and the updated parameters, and the metrics, of one random rollout."""
    agent = PPO(rollout_steps=step_count, epochs=2, **options).build(SPEC)
    observation = np.random.default_rng(0).standard_normal((step_count + 1, 1, 3), np.float32)
    is_done = np.zeros((step_count, 1), bool)

    def learn(observation, is_done):
        policy = agent.init_policy(KEY)
        (network,), mask = policy.networks, jnp.ones((step_count, 1, 0), bool)
        vector = 0.1 * jax.random.normal(KEY, network.vector.shape)
        policy = policy._replace(networks=(network.replace_vector(vector),))
        decision = agent.act(policy, (None,), observation[:-1, 0], mask[:, 0], KEY, explore=True)
        action, extras = jax.tree.map(lambda x: x[:, None], (decision.action, decision.extras))
        outcome = observation[1:, :, 0], is_done, is_done, observation[1:], None
        batch = Transition(observation[:-1], mask, action, extras, None, *outcome)
        state, metrics, *_ = agent.learn(
            AgentState(policy, agent.init_learner(policy, KEY)), batch, KEY
        )
        return policy.networks[0], state.policy.networks[0], metrics

    return jax.device_get(jax.jit(learn)(observation, is_done))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "step_count"), [(4, 1024), (130, 8)])
def test_tasks_match_joint_training_without_gradient_clipping(width, step_count, monkeypatch):
    options = {"hidden_sizes": (width,), "max_gradient_norm": None, "entropy": "target"}
    options |= {"batch_size": step_count // 2}
    _, actual, metrics = run_update(step_count, learning_rate=0.01, **options)
    # The oracle also computes each gradient in one piece.
    monkeypatch.setattr("plywise.agents.on_policy.agent.MAX_CHUNK_SIZE", 0)
    initial, expected, expected_metrics = run_update(
        step_count, optimizer=optax.adam(0.01), **options
    )
    assert np.abs(expected.vector - initial.vector).max() > 0.02
    np.testing.assert_allclose(actual.vector, expected.vector, atol=1e-4)
    for name, value in expected_metrics.items():
        np.testing.assert_allclose(metrics[name], value, 1e-3, 1e-5, err_msg=name)


@pytest.mark.slow
def test_the_gradients_of_the_actor_and_the_critic_are_clipped_separately():
    options = {"optimizer": "sgd", "learning_rate": 1.0, "reward_scale": 1, "fit_value_bias": False}
    initial, updated, _ = run_update(8, hidden_sizes=(), max_gradient_norm=1e-3, **options)
    log_std, *layer = (
        initial.replace_vector(updated.vector - initial.vector).split_arrays().values()
    )
    actor_step = np.concatenate([log_std.ravel(), *(x[0].ravel() for x in layer)])
    critic_step = np.concatenate([x[1].ravel() for x in layer])
    # Each of the two steps is too short to change the direction of the next.
    assert [np.linalg.norm(x) for x in (actor_step, critic_step)] == pytest.approx([2e-3] * 2, 0.01)
