"""Adapts custom transition, reward, termination and initial functions to encoded batches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.observation_codec import ObservationCodec
from plywise.core.options import MissingFunction
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spaces import assemble_value
from plywise.core.spec import Spec
from plywise.envs.adapters.jax_common import decode_action

FUNCTION_EXAMPLES = {
    "transition": "(observation, action, key): return observation + 0.1 * jnp.sum(action)",
    "reward": "(observation, action, next_observation): return -jnp.sum(next_observation**2)",
    "termination": "(observation, action, next_observation): return next_observation[0] > 1",
    "initial": "(key): return jax.random.normal(key, env.observation_space.shape)",
}


def unflatten_observations[Values: (NDArray, Array)](
    codec: ObservationCodec, observations: Values
) -> PyTree:
    """Restores the structure of a space of Boxes from NumPy or JAX `observations`, [..., size]."""
    batch_shape = observations.shape[:-1]
    field_values = (
        flat_values.reshape(batch_shape + field.leaf.space.shape)
        for field, flat_values in codec.split_fields(observations)
    )
    return assemble_value(codec.space, field_values)


def _convert_to_philox_key(key: Array) -> Array:
    """Gives custom code one key type everywhere, whichever generator its caller uses."""
    return wrap_key(jax.random.key_data(key))


def wrap_custom_function(
    component: str, function: Callable[..., PyTree], spec: Spec
) -> Callable[..., Array]:
    """Returns a version of `function` that takes batches of encoded observations and actions.

    Calls `function` once on zeros, and raises `UsageError` if it would fail in training.
    """
    codec, action_codec = spec.observations, spec.actions

    def apply_function(*arguments: Array) -> Array:
        if component == "initial":
            return codec.encode_traced(jnp, function(_convert_to_philox_key(*arguments)))
        observation, action, last_argument = arguments
        decoded_inputs = (
            unflatten_observations(codec, observation),
            decode_action(action_codec, action),
        )
        if component == "transition":
            key = _convert_to_philox_key(last_argument)
            return codec.encode_traced(jnp, function(*decoded_inputs, key))
        value = jnp.asarray(function(*decoded_inputs, unflatten_observations(codec, last_argument)))
        if value.size != 1:
            raise UsageError(f"expected a scalar result, got shape {value.shape}")
        if component == "termination" and value.dtype != bool:
            raise UsageError(f"expected a bool result, got {value.dtype}")
        return value.reshape(()).astype(bool if component == "termination" else jnp.float32)

    def call_on_zeros() -> Array:
        observation, key = jnp.zeros(codec.size), wrap_key(DUMMY_KEY)
        action = action_codec.join_components(
            jnp.zeros(len(action_codec.sizes)), jnp.zeros(action_codec.dimensions)
        )
        last_argument = key if component == "transition" else observation
        return (
            apply_function(key)
            if component == "initial"
            else apply_function(observation, action, last_argument)
        )

    try:
        if not isinstance(function, MissingFunction):
            # Without index checks, JAX clamps an out-of-bounds index.
            jax.jit(checkify.checkify(call_on_zeros, checkify.index_checks))()[0].throw()
    except Exception as error:
        error_prefix = f"{type(error).__name__}: " * (not isinstance(error, UsageError))
        raise UsageError(
            f"{component}_function is invalid: {error_prefix}{str(error).partition(chr(10))[0]}. "
            "It receives one transition at a time, as traced JAX arrays, so it must use "
            "jax.numpy, and jnp.where instead of if. For example: def "
            f"{component}{FUNCTION_EXAMPLES[component]}"
        ) from error
    return jax.vmap(apply_function)
