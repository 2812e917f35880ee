"""Automatic tuning of the entropy temperature towards a target entropy (Haarnoja et al., 2018)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from plywise.agents.components.options import EntropyTargetOptions

LOG_TEMPERATURE_LIMITS = math.log(1e-8), math.log(1e3)
"""Without limits, an unreachable target entropy drives the temperature to zero or infinity."""


class TemperatureState(NamedTuple):
    log_value: Float[Array, ""]
    optimizer: optax.OptState
    value: Float[Array, ""]
    """The temperature (alpha): exp(`log_value`), after damping."""


class Temperature:
    def __init__(self, options: EntropyTargetOptions, dimensions: int, *, damping: float = 0.0):
        """Configures the temperature for `dimensions` continuous action dimensions.

        `damping` is a proportional term: each nat of current excess entropy lowers the log
        temperature by `damping`. It prevents oscillation where the entropy responds slowly.
        """
        self._options, self._dimensions, self._damping = options, dimensions, damping
        self._optimizer = optax.adam(options.temperature_learning_rate)

    def init(self, shape: tuple[int, ...] = ()) -> TemperatureState:
        log_temperature = jnp.full(shape, math.log(self._options.initial_temperature), jnp.float32)
        return TemperatureState(
            log_temperature, self._optimizer.init(log_temperature), jnp.exp(log_temperature)
        )

    def compute_target_entropy(self, max_discrete_entropy: Array | float) -> Array:
        continuous_target = self._options.entropy_per_dimension * self._dimensions
        return continuous_target + self._options.entropy_share * jnp.asarray(max_discrete_entropy)

    def step(self, state: TemperatureState, excess_entropy: Float[Array, ""]) -> TemperatureState:
        """Takes one Adam step on log(alpha) * `excess_entropy`, the entropy minus its target."""
        update, optimizer_state = self._optimizer.update(excess_entropy, state.optimizer)
        log_temperature = jnp.clip(state.log_value + update, *LOG_TEMPERATURE_LIMITS)
        damped_log_temperature = jnp.clip(
            log_temperature - self._damping * excess_entropy, *LOG_TEMPERATURE_LIMITS
        )
        return TemperatureState(log_temperature, optimizer_state, jnp.exp(damped_log_temperature))
