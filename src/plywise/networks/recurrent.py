"""A gated recurrent unit (Cho et al., 2014) whose state is reset at the start of each episode."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from plywise.core.precision import multiply_matrices
from plywise.networks.parameter_layout import declare_parameter


class GRU(eqx.Module):
    """The last axis of each array concatenates the reset gate, update gate and candidate state."""

    input_weight: Float[Array, "inputs 3*size"]
    state_weight: Float[Array, "size 3*size"]
    bias: Float[Array, "1 1 3*size"]

    def __init__(self, input_size: int, state_size: int):
        self.input_weight = declare_parameter((input_size, 3 * state_size), input_size**-0.5)
        self.state_weight = declare_parameter((state_size, 3 * state_size), 0.5 * state_size**-0.5)
        self.bias = declare_parameter((1, 1, 3 * state_size))

    def __call__(
        self,
        inputs: Float[Array, "time batch inputs"],
        is_first: Bool[Array, "time batch"],
        state: Float[Array, "batch size"],
    ) -> Float[Array, "time batch size"]:
        """Returns the hidden state after each step, starting from zeros where `is_first`."""

        def apply_step(state: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            state = jnp.where(step_inputs[1][:, None], 0.0, state)
            reset, update, candidate = jnp.split(step_inputs[0], 3, axis=-1)
            state_reset, state_update, state_candidate = jnp.split(
                multiply_matrices(state, self.state_weight), 3, axis=-1
            )
            candidate = jnp.tanh(candidate + jax.nn.sigmoid(reset + state_reset) * state_candidate)
            state = candidate + jax.nn.sigmoid(update + state_update) * (state - candidate)
            return state, state

        gate_inputs = multiply_matrices(inputs, self.input_weight) + self.bias
        return jax.lax.scan(apply_step, state, (gate_inputs, is_first))[1]
