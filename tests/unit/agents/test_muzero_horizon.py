"""MuZero's search at the shortest adaptive horizon."""

import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

from plywise import MuZero
from plywise.core.spec import Spec

KEY = jax.random.key(0)
SPEC = Spec(observation_space=spaces.Box(-1, 1, (1,)), action_space=spaces.Discrete(2))
SIZES = {"hidden_sizes": (16,), "latent_size": 4, "unroll_steps": 2, "td_steps": 2}
SIZES |= {"reanalyse": 0, "consistency_weight": 0, "simulations": 4}


@pytest.mark.slow
def test_search_at_the_shortest_horizon_is_a_one_step_lookahead():
    agent = MuZero(**SIZES, discount=0.5, policy_smoothing=0).build(SPEC)
    policy = agent.init_policy(KEY)
    parameters = jax.tree.map(lambda x: 0.5 * jax.random.normal(KEY, x.shape), policy.parameters)
    policy = policy._replace(parameters=parameters, transition_error=jnp.float32(1))
    observations, weights = jnp.ones((2, 1)), agent.layout.unflatten_parameters(parameters)
    _, result, _ = jax.jit(agent.plan_action)(
        policy, observations, jnp.ones((2, 2), bool), KEY, None
    )

    @jax.jit
    def compute_action_values():
        latent = weights.apply_representation(policy.statistics, observations)
        latent, rewards = weights.apply_dynamics(latent, jnp.eye(2))
        return rewards[:, 0] + 0.5 * agent.predict_policy_value(weights, latent)[1]

    expected = float(result.policy[0] @ compute_action_values())
    assert result.value[0] == pytest.approx(expected, rel=1e-4)
