"""Class weights for binary labels, so that a classifier learns a rare class and stays calibrated.

Multiplying the loss of the positive class by `r` adds `log r` to the optimal logit. A classifier
trains with that `logit_shift` added to its output bias, which is subtracted afterwards.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

MINORITY_FRACTION = 0.25
"""A class below this fraction of the rows is rare, and gets this fraction of the total weight."""
NEWTON_STEPS, BIAS_PRECISION = 5, 0.1


class ClassBalance(NamedTuple):
    weights: Float[Array, "rows outputs"]
    """The mean of each column over the valid rows is 1."""
    logit_shift: Float[Array, " outputs"]
    is_rare: Bool[Array, " rows"]
    """The rows to oversample for a rare label. Their fraction is below `MINORITY_FRACTION`."""

    @classmethod
    def from_labels(
        cls, labels: Float[Array, "rows outputs"], is_valid: Bool[Array, " rows"]
    ) -> Self:
        positive_rate = labels.sum(0, where=is_valid[:, None]) / jnp.maximum(is_valid.sum(), 1)
        minority_label, minority_rate = (
            positive_rate < 0.5,
            jnp.minimum(positive_rate, 1 - positive_rate),
        )
        target_odds = MINORITY_FRACTION / (1 - MINORITY_FRACTION)
        weight_ratio = jnp.where(minority_rate > 0, target_odds * (1 / minority_rate - 1), 1).clip(
            1
        )
        is_minority = (labels > 0.5) == minority_label[None]
        is_oversampled = minority_rate < MINORITY_FRACTION / labels.shape[1]
        mean_weight = 1 + (weight_ratio - 1) * minority_rate
        return cls(
            jnp.where(is_minority, weight_ratio[None], 1) / mean_weight[None],
            jnp.where(minority_label, 1, -1) * jnp.log(weight_ratio),
            (is_minority & is_oversampled[None]).any(1) & is_valid,
        )


def fit_bias_correction(
    logits: Float[Array, "outputs rows"],
    labels: Float[Array, "outputs rows"],
    row_counts: Float[Array, " rows"],
) -> Float[Array, " outputs"]:
    """Returns the offset of each output's logits that makes its mean probability the label rate.

    Each row is weighted by its entry in `row_counts`. A weak Gaussian prior bounds the offset if
    the classes are separable.
    """

    def apply_newton_step(_: Array, offset: Array) -> Array:
        probabilities = jax.nn.sigmoid(logits + offset[:, None])
        gradient = (probabilities - labels) @ row_counts + BIAS_PRECISION * offset
        curvature = (probabilities * (1 - probabilities)) @ row_counts + BIAS_PRECISION
        return offset - (gradient / curvature).clip(-1, 1)

    return jax.lax.fori_loop(0, NEWTON_STEPS, apply_newton_step, jnp.zeros(len(logits)))
