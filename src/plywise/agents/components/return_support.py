"""Adapts the atoms of a distributional critic to the range of the observed rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.maths.running_statistics import MAX_SCALE_DROP, RewardStatistics, RewardTransform

Weight = Float[Array, "*critics outputs inputs"]
Bias = Float[Array, "*critics outputs 1"]

MAX_SUPPORT_STEP = 0.02
"""Maximum change of a trained critic's support bound per update, as a fraction of its width."""
MAX_LOGIT_PENALTY = 10.0


class CriticScaling(NamedTuple):
    """The reward transform and support that define the units of a critic's outputs."""

    transform: RewardTransform
    support: Float[Array, " 2"] | None
    """The lowest and highest atom times (1 - discount), or None if the support is not adaptive."""


class ReturnSupport(NamedTuple):
    """`size` evenly spaced atoms over `value_range`, or over an adaptive range if it is empty."""

    size: int
    value_range: tuple[float, ...]
    discount: float

    def init_support(self) -> Array | None:
        return None if self.value_range else jnp.zeros(2, jnp.float32)

    def update_support(
        self,
        old_scaling: CriticScaling,
        statistics: RewardStatistics,
        transform: RewardTransform,
        is_trained: Array,
    ) -> Array | None:
        """Moves the support towards the range of discounted sums of recurring rewards."""
        if old_scaling.support is None:
            return None
        rate = statistics.termination_rate
        offset = (1 - rate) * transform.step_offset + rate * transform.value_offset
        low, high = statistics.recurring_range - offset
        required_support = jnp.stack([low.clip(max=0), high.clip(min=0)])
        required_support += (1 - self.discount) * transform.value_offset
        # Interpolating logits is accurate only for small shifts of the support.
        max_change = MAX_SUPPORT_STEP * (old_scaling.support[1] - old_scaling.support[0])
        limited_support = required_support.clip(
            old_scaling.support - max_change, old_scaling.support + max_change
        )
        return jnp.where(
            is_trained & _is_comparable(old_scaling.support, required_support),
            limited_support,
            required_support,
        )

    def convert_layer(
        self, weight: Weight, bias: Bias, old_scaling: CriticScaling, new_scaling: CriticScaling
    ) -> tuple[Weight, Bias]:
        """Returns the layer whose logits are interpolated from the old atoms at the new atoms."""
        if old_scaling.support is None or new_scaling.support is None:
            return weight, bias
        old_support, new_support = old_scaling.support, new_scaling.support

        def interpolate_layer() -> tuple[Weight, Bias]:
            indices, last_index = jnp.arange(self.size, dtype=jnp.float32), self.size - 1
            is_valid, width = (
                _is_comparable(old_support, new_support),
                new_support[1] - new_support[0],
            )
            positions = (new_support[0] - old_support[0]) * last_index + width * indices
            positions /= jnp.where(is_valid, old_support[1] - old_support[0], 1.0)
            clipped_positions = positions.clip(0, last_index)
            interpolation_matrix = is_valid * (
                1 - jnp.abs(clipped_positions[:, None] - indices[None])
            ).clip(0)
            # A critic that was fitted to no reward, or to a discarded outlier, predicts 0 instead.
            value_offset = new_scaling.transform.value_offset
            zero_position = (1 - self.discount) * value_offset - new_support[0]
            zero_position *= last_index / jnp.where(width > 0, width, 1.0)
            distances = jnp.abs(
                jnp.where(is_valid, positions - clipped_positions, indices - zero_position)
            )
            penalty = jnp.minimum(2 * distances, MAX_LOGIT_PENALTY)[:, None]
            new_weight, new_bias = [
                jnp.einsum("no,...oi->...ni", interpolation_matrix, x) for x in (weight, bias)
            ]
            return new_weight, new_bias - jax.lax.broadcast_to_rank(penalty, bias.ndim)

        return jax.lax.cond(
            (old_support != new_support).any(), interpolate_layer, lambda: (weight, bias)
        )

    def make_atoms(self, scaling: CriticScaling) -> Float[Array, " size"]:
        """Returns the atoms in the units of `scaling.transform`."""
        low: Array | float
        high: Array | float
        if scaling.support is None:
            low, high = self.value_range
        else:
            low, high = scaling.support / (1 - self.discount)
            high = jnp.where(high > low, high, low + 1)
        offset, scale = scaling.transform.value_offset, scaling.transform.scale
        return jnp.linspace(low - offset, high - offset, self.size) / scale


def _is_comparable(old_support: Array, new_support: Array) -> Array:
    """Returns whether a critic trained on `old_support` can be converted to `new_support`."""
    old_width, new_width = old_support[1] - old_support[0], new_support[1] - new_support[0]
    return (old_width > 0) & (old_width < MAX_SCALE_DROP * new_width)
