"""Rescales an on-policy actor's output where the action bounds far exceed the optimal range.

The actor's units map the bounds to -1 and 1. If the bounds are placeholders, the actor's noise
and its optimiser's steps are too large by orders of magnitude, which gradient descent takes
hundreds of rollouts to correct. Each wide dimension therefore has a factor that contracts the
actor's output towards the action 0, and that follows the policy gradient between rollouts.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from plywise.core.action_codec import ActionCodec
from plywise.maths.distributions import Gaussian

MIN_RADIUS = 10.0
"""A dimension is wide if high - low >= 2 * MIN_RADIUS."""
WINDOW_STEPS = 1024
"""Shorter rollouts are pooled until they hold this many steps, and take proportional steps."""
STEP_SIZE = 1.5
"""The change of a factor's logarithm in one window, per unit of correlation."""
MAX_MEAN_SHIFT = 0.6
"""A mean n standard deviations from the origin moves by at most MAX_MEAN_SHIFT / n of them."""
SIGNIFICANCE = 3.0
"""Correlations within this many standard errors of 0 leave a factor unchanged."""


class ActionScaleState(NamedTuple):
    log_factor: Float[Array, " dimensions"]
    correlation: Float[Array, " dimensions"]
    """Correlation of the advantage with the score function of `log_factor`, over one window."""


class ActionScale:
    def __init__(self, codec: ActionCodec, *, squashed: bool):
        centre, radius = codec.centre, codec.radius
        is_wide = codec.is_bounded & (radius >= MIN_RADIUS)
        self.is_active = bool(is_wide.any())
        radius = np.where(is_wide, radius, 1.0)
        # At the minimum factor, the actor uses the environment's units, as with unbounded actions.
        self._min_log_factor = -np.log(radius).astype(np.float32)
        limit = 1 - 1 / radius if squashed else 1
        origin = np.clip(-centre / radius, -limit, limit)
        self._origin = (np.arctanh(origin) if squashed else origin).astype(np.float32)

    def init(self) -> ActionScaleState | None:
        zeros = jnp.zeros(len(self._origin), jnp.float32)
        return ActionScaleState(zeros, zeros) if self.is_active else None

    def scale_actions(self, state: ActionScaleState | None, samples: Array) -> Array:
        """Maps the actor's `samples`, [batch, dimensions], to actions before any squashing."""
        if state is None:
            return samples
        factor = jnp.exp(state.log_factor)
        return factor[None] * samples + ((1 - factor) * self._origin)[None]

    def update(
        self, state: ActionScaleState, gaussian: Gaussian, samples: Array, advantage: Array
    ) -> ActionScaleState:
        """Returns `state` after one natural-gradient step on `log_factor`.

        `samples`, [batch, dimensions], were drawn from `gaussian`. `advantage` is [batch].
        """
        inverse_std = jnp.exp(-gaussian.log_deviation)
        noise = (samples - gaussian.mean) * inverse_std
        offset = (gaussian.mean - self._origin[None]) * inverse_std
        # Contraction also shifts the mean, so the gradient opposes it where `offset` is needed.
        score, fisher = noise**2 - 1 + noise * offset, 2 + (offset**2).mean(0)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-30)
        correlation = (advantage[:, None] * score).mean(0) / jnp.sqrt(fisher)
        weight = min(1.0, len(samples) / WINDOW_STEPS)
        correlation = state.correlation + weight * (correlation - state.correlation)
        threshold = SIGNIFICANCE / max(len(samples), WINDOW_STEPS) ** 0.5
        step = STEP_SIZE * weight * (correlation - correlation.clip(-threshold, threshold))
        # The optimiser also moves the mean, so a large additional step would overshoot.
        limit = MAX_MEAN_SHIFT / (fisher - 2 + 1e-6)
        log_factor = state.log_factor + (step * jnp.sqrt(2 / fisher)).clip(
            -weight * limit, weight * limit
        )
        return ActionScaleState(log_factor.clip(self._min_log_factor, 0), correlation)
