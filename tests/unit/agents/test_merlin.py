"""MERLIN's KL divergence, recurrent state and gradient flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise import MERLIN
from plywise.agents.on_policy.merlin_networks import compute_posterior_kl
from plywise.core.spec import Spec
from plywise.maths.distributions import Gaussian
from plywise.networks.observation_encoder import RecurrentInputs

KEY = jax.random.key(0)
MIXED_ACTION_SPACE = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2,))])
SPEC = Spec(observation_space=spaces.Box(-9, 9, (2,)), action_space=MIXED_ACTION_SPACE)


def test_kl_divergence_matches_that_of_two_gaussians():
    shift, log_ratio, log_variance = np.float32(np.random.default_rng(0).normal(size=(3, 4, 5)))
    posterior, prior = (
        Gaussian(shift, (log_variance + log_ratio) / 2),
        Gaussian(0, log_variance / 2),
    )
    actual = compute_posterior_kl(shift, log_ratio, log_variance)
    np.testing.assert_allclose(actual, posterior.compute_kl_divergence(prior), rtol=1e-4)


@pytest.mark.slow
def test_training_reproduces_acting_values_and_actor_gradient_skips_the_posterior():
    agent = MERLIN(latent_size=3, memory_rows=4, memory_size=4).build(SPEC)
    policy, layout = agent.init_policy(KEY), agent._layouts[0]
    vector = policy.networks[0].vector + 0.3 * jax.random.normal(
        KEY, policy.networks[0].vector.shape
    )
    policy, observations = (
        policy._replace(networks=(policy.networks[0].replace_vector(vector),)),
        jax.random.normal(KEY, (6, 2, 2)),
    )

    def act(carry, inputs):
        return agent.act(policy, carry, inputs[0], jnp.ones((2, 3), bool), inputs[1], explore=True)[
            1:
        ]

    _, extras = jax.lax.scan(act, agent.init_carry(2), (observations, jax.random.split(KEY, 6)))
    recurrent_inputs = RecurrentInputs(
        extras.carries[0].state[0], extras.carries[0].action, jnp.zeros((6, 2), bool)
    )

    def compute_outputs(vector):
        network = layout.unflatten_parameters(vector)
        features = network.encoder(policy.statistics, observations, recurrent_inputs)
        return network.apply_heads(features.reshape(12, -1))

    np.testing.assert_allclose(jax.jit(compute_outputs)(vector)[1], extras.value.ravel(), atol=1e-4)
    gradient = layout.unflatten_parameters(
        jax.jit(jax.grad(lambda x: compute_outputs(x)[0].sum()))(vector)
    ).encoder
    assert (
        gradient.actor_query.layers[0].weight.any()
        and not gradient.posterior.layers[0].weight.any()
    )
