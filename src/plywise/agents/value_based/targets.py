"""The parts of Q-learning targets: greedy and soft policies, and the values that they select."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.agents.value_based.exploration import ActionMask, QValues, select_best_actions
from plywise.agents.value_based.network import QOutputs
from plywise.maths.distributions import MASKED_LOGIT

MAX_MUNCHAUSEN_PENALTY = 1.0
"""The clipping limit of temperature * log-probability, in multiples of the reward scale."""


def select_outputs(outputs: QOutputs, is_selected: ActionMask) -> Float[Array, "size batch"]:
    """Returns the `outputs` of the one action per column at which `is_selected` is true."""
    return jnp.where(is_selected[:, None], outputs, 0).sum(0)


def select_greedy_outputs(
    outputs: QOutputs, q_values: QValues, mask: ActionMask
) -> Float[Array, "size batch"]:
    """Returns the `outputs` of the legal action with the highest of `q_values`."""
    indices = select_best_actions(q_values, mask)
    return select_outputs(outputs, jnp.arange(len(mask))[:, None] == indices[None])


def compute_log_policy(q_values: QValues, mask: ActionMask, temperature: Array) -> QValues:
    """Returns log softmax(`q_values` / `temperature`) over the legal actions."""
    return jax.nn.log_softmax(jnp.where(mask, q_values / temperature, MASKED_LOGIT), axis=0)


def mix_outputs(outputs: QOutputs, probabilities: QValues) -> Float[Array, "size batch"]:
    """Returns the expected Q-value, or the logits of the mixture of return distributions."""
    if outputs.shape[1] == 1:
        return (probabilities[:, None] * outputs).sum(0)
    return jnp.log((probabilities[:, None] * jax.nn.softmax(outputs, axis=1)).sum(0))
