"""Step sizes of on-policy agents when advantages are small."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise.agents.on_policy.state import PolicyExtras
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition

KEY = jax.random.key(0)
UNIT_BOX = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("algorithm", [plywise.A2C, plywise.TRPO])
@pytest.mark.slow
def test_steps_shrink_with_advantages_far_below_the_reward_scale(algorithm):
    spec = Spec(observation_space=UNIT_BOX, action_space=spaces.Discrete(2))
    agent = algorithm(hidden_sizes=(), reward_scale=1).build(spec)

    @jax.jit
    def run_update(value_error):
        policy = agent.init_policy(KEY)
        action, zeros = jnp.arange(8)[None] % 2, jnp.zeros((1, 8))
        value, carry = 1 + value_error * (2 * action - 1), agent.init_carry(8)
        extras = PolicyExtras(jnp.zeros((1, 8, 0)), zeros + np.log(0.5), value, carry, None)
        observation, mask = zeros[..., None], jnp.ones((1, 8, 2), bool)
        outcome = zeros + 1, zeros == 0, zeros != 0, observation, None
        batch = Transition(observation, mask, action, extras, None, *outcome)
        update_output = agent.learn(AgentState(policy, agent.init_learner(policy, KEY)), batch, KEY)
        parameter_update = update_output.state.policy.networks[0].vector - policy.networks[0].vector
        return update_output.metrics["learner/step_scale"], jnp.abs(parameter_update).max()

    # Every reward is 1, so the floor is 0.1. TRPO's step is proportional to sqrt(KL limit).
    (full_scale, full_step), (small_scale, small_step) = run_update(0.5), run_update(1e-4)
    assert (full_scale, small_scale) == (1, pytest.approx(1e-3, rel=0.01))
    expected = 1e-3 if algorithm is plywise.A2C else 1e-3**0.5
    assert float(small_step / full_step) == pytest.approx(expected, rel=0.25)
