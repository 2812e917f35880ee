"""Curiosity losses and the intrinsic reward, checked against hand-computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import PPO
from plywise.agents.components.curiosity import TransitionBatch
from plywise.core.spec import Spec

KEY = jax.random.key(0)
MIXED_ACTION_SPACE = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2,))])
SPEC = Spec(observation_space=spaces.Box(-9, 9, (2,)), action_space=MIXED_ACTION_SPACE)
TRANSITIONS = TransitionBatch(
    jnp.float32([[1, 2]]), jnp.float32([[2, 0.5, -1]]), jnp.float32([[3, -1]]), jnp.ones(1, bool)
)


def build_curiosity_agent(**options):
    agent = PPO(curiosity=True, **options).build(SPEC)
    return agent, agent.init_learner(agent.init_policy(KEY), KEY)[1]


@pytest.mark.slow
def test_curiosity_losses_match_hand_computation():
    agent, curiosity_state = build_curiosity_agent()
    errors = agent.compute_errors(
        0 * curiosity_state.parameters.vector, curiosity_state.statistics, TRANSITIONS
    )
    assert errors == {"loss/forward": pytest.approx(0.5 * (9 + 1) / 2)}
    agent, curiosity_state = build_curiosity_agent(curiosity_encoder=4)
    errors = agent.compute_errors(
        0 * curiosity_state.parameters.vector, curiosity_state.statistics, TRANSITIONS
    )
    assert errors["loss/inverse"][0] == pytest.approx(np.log(3) + 0.5 * (0.25 + 1) / 2)


def test_only_the_inverse_model_trains_the_encoder():
    agent, curiosity_state = build_curiosity_agent(curiosity_encoder=4)
    gradients = jax.jit(
        jax.jacrev(lambda x: agent.compute_errors(x, curiosity_state.statistics, TRANSITIONS))
    )(curiosity_state.parameters)
    has_encoder_gradient = {
        name: bool(
            agent._layout.unflatten_parameters(x.vector[0]).representation.layers[0].weight.any()
        )
        for name, x in gradients.items()
    }
    assert has_encoder_gradient == {"loss/forward": False, "loss/inverse": True}


@pytest.mark.parametrize(
    ("is_centred", "expected"), [(False, [2 / 5**0.5, 6 / 5**0.5, 10]), (True, [-2, 2, 10])]
)
def test_intrinsic_reward_is_standardised_clipped_and_weighted(is_centred, expected):
    agent, curiosity_state = build_curiosity_agent(curiosity_weight=2, curiosity_centred=is_centred)
    _, bonus = agent.compute_bonus(
        curiosity_state, jnp.float32([1, 3, 99]), jnp.array([True, True, False])
    )
    assert bonus.tolist() == pytest.approx(expected)
