"""Loss functions, their statistics and the deterministic policy gradient objective."""

import jax
import jax.numpy as jnp
import numpy as np
from random_arrays import sample_normal

from plywise.maths import losses


def test_error_losses_and_statistics_match_hand_computation():
    errors = jnp.float32([0.5, -3])
    assert losses.compute_error_loss("squared", errors).tolist() == [0.125, 4.5]
    assert losses.compute_error_loss("huber", errors).tolist() == [0.125, 2.5]
    assert losses.compute_explained_variance(jnp.float32(1), jnp.float32(4)) == 0.75
    assert losses.compute_explained_variance(jnp.float32(1), jnp.float32(0)) == 0
    values = sample_normal(500)
    counts, _ = np.histogram(values / 2, 20, (-5, 5))
    histogram = losses.compute_histogram(jnp.asarray(values), jnp.float32(2))
    np.testing.assert_allclose(histogram, counts / 500)


def test_dpg_objective_clips_the_action_gradient_elementwise_and_stops_the_critic_gradient():
    def compute_objective(action, weights):
        return losses.compute_dpg_objective(lambda x: x @ weights, action, 2.0).sum()

    arguments = jnp.ones((1, 3)), jnp.float32([5, -0.5, -7])
    value, (gradient, critic_gradient) = jax.jit(jax.value_and_grad(compute_objective, (0, 1)))(
        *arguments
    )
    assert (value, gradient.tolist(), critic_gradient.tolist()) == (
        -2.5,
        [[2, -0.5, -2]],
        [0, 0, 0],
    )
