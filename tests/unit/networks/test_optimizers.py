"""The optimiser's L2 penalty and learning rate decay."""

import jax.numpy as jnp
import optax

from plywise.core.flat_parameters import FlatParameters
from plywise.networks.optimizers import Optimizer


def test_l2_penalty_and_learning_rate_decay_match_hand_computed_values():
    optimizer = Optimizer("sgd", learning_rate=0.5, half_life=1, l2=0.25, max_norm=100)
    weights = {"w": jnp.float32([4])}
    first_step = optimizer.step(weights, {"w": jnp.ones(1)}, optimizer.init(weights))
    assert (first_step.parameters["w"][0], first_step.l2_loss, first_step.gradient_norm) == (
        4 - 0.5 * 2,
        2,
        2,
    )
    second_step = optimizer.step(first_step.parameters, {"w": jnp.zeros(1)}, first_step.state)
    assert second_step.parameters["w"][0] == 3 - 0.25 * 0.75


def test_custom_transformation_receives_flat_parameters_as_named_arrays():
    transformation = optax.add_decayed_weights(
        -0.5, mask=lambda arrays: {name: name == "weight" for name in arrays}
    )
    optimizer = Optimizer(transformation, learning_rate=1, half_life=0, l2=0, max_norm=None)
    parameters = FlatParameters(jnp.float32([2, 4, 8]), (("weight", (2,)), ("bias", (1,))))
    gradient = parameters.replace_vector(jnp.zeros(3))
    step = optimizer.step(parameters, gradient, optimizer.init(parameters))
    assert step.parameters.vector.tolist() == [1, 2, 8]
