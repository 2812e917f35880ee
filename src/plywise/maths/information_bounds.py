"""Lower bounds on mutual information, from a critic's scores of positive and negative pairs.

DV is the Donsker-Varadhan bound, as in Belghazi et al. (2018). KLD is from Nguyen et al. (2010),
and JSD from Hjelm et al. (2019).
"""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.maths.ring_buffer import Buffer
from plywise.maths.running_statistics import get_adaptive_rate

Estimator = Literal["dv", "kld", "jsd"]
Sampler = Literal["buffer", "double-buffer", "shuffle", "shift"]
AVERAGE_SPEED = 10
MAX_EXPONENT = 20.0


class Average(NamedTuple):
    """The log of the moving average of exp(negative score). Each critic needs a separate one."""

    count: Any = 0.0
    logarithm: Array | float = 0.0


class Bound(NamedTuple):
    """The output of `bound`. `estimate`, `loss` and `pointwise` have one value per pair."""

    estimate: Array
    """Its mean is in nats. For JSD, which is not an information, it is the positive score."""
    loss: Array
    pointwise: Array
    average: Average | None


def _compute_linearised_exp(x: Array) -> Array:
    """Returns exp(x), continued linearly above `MAX_EXPONENT` to keep a nonzero gradient."""
    clipped_exponent = jnp.minimum(x, MAX_EXPONENT)
    return jnp.exp(clipped_exponent) * (1 + (x - clipped_exponent))


def bound(estimator: Estimator, true: Array, false: Array, average: Average | None = None) -> Bound:
    """Returns the bound `estimator` for the scores of positive (`true`) and negative pairs.

    `false` has the shape of `true`, or an extra leading axis for several negative samples per pair.
    If `average` is given, DV's gradient uses that moving average instead of the batch mean, which
    would bias it.
    """
    validate_option("estimator", estimator, Estimator)
    if jnp.shape(true) not in (jnp.shape(false), jnp.shape(false)[1:]):
        raise UsageError(
            "false must have the shape of true, optionally with one leading axis; "
            f"got shapes {jnp.shape(true)} and {jnp.shape(false)} for true and false"
        )
    if average is not None and estimator != "dv":
        raise UsageError(f"average requires estimator='dv', got {estimator!r}")
    false = jnp.reshape(false, (-1, *jnp.shape(true)))
    if estimator == "kld":
        estimate = true - _compute_linearised_exp(false).mean(0) + 1
        return Bound(estimate, -estimate, true, None)
    if estimator == "jsd":
        loss = jax.nn.softplus(-true) + jax.nn.softplus(false).mean(0) - math.log(4)
        return Bound(true, loss, true, None)
    log_normaliser = batch_log_mean = jax.nn.logsumexp(false) - math.log(false.size)
    if average is not None:
        rate = get_adaptive_rate(average.count, AVERAGE_SPEED)
        log_normaliser = jnp.logaddexp(
            average.logarithm + jnp.log1p(-rate), batch_log_mean + jnp.log(rate)
        )
        average = Average(average.count + 1, jax.lax.stop_gradient(log_normaliser))
    estimate = true - batch_log_mean - (jnp.exp(false - batch_log_mean).mean(0) - 1)
    loss = jnp.exp(false - jax.lax.stop_gradient(log_normaliser)).mean(0) - true
    return Bound(estimate, loss, true - log_normaliser, average)


def false_pairs(
    sampler: Sampler,
    x: Array,
    y: Array,
    key: PRNGKeyArray,
    past: tuple[Buffer, Buffer] | None = None,
) -> tuple[Array, Array]:
    """Returns negative samples: rows of `x` and `y` that are paired independently.

    `past` contains the buffers of earlier rows of `x` and `y`, and must not yet include this batch.
    """
    validate_option("sampler", sampler, Sampler)
    if sampler == "shift":
        return x, jnp.roll(y, 1, axis=0)
    if sampler == "shuffle":
        # A random cyclic permutation, so that no row keeps its original pairing.
        order = jax.random.permutation(key, len(y))
        return x, y[jnp.zeros_like(order).at[order].set(jnp.roll(order, 1))]
    if past is None:
        raise UsageError(f"sampler {sampler!r} requires past, a Buffer each for x and y")
    x_key, y_key = jax.random.split(key)
    return x if sampler == "buffer" else past[0].sample(x_key, len(x)), past[1].sample(
        y_key, len(y)
    )
