"""Losses and diagnostics shared by the actor-critic algorithms."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

ErrorLoss = Literal["squared", "huber"]
HISTOGRAM_LIMIT, HISTOGRAM_BINS = 5, 20


def compute_error_loss(loss_name: ErrorLoss, error: Array) -> Array:
    """Returns error ** 2 / 2. The "huber" loss is linear where |error| exceeds 1."""
    if loss_name == "squared":
        return 0.5 * error**2
    return jnp.where(jnp.abs(error) < 1, 0.5 * error**2, jnp.abs(error) - 0.5)


def compute_dpg_objective(
    compute_q: Callable[[Float[Array, "batch dimensions"]], Float[Array, " batch"]],
    action: Float[Array, "batch dimensions"],
    gradient_limit: float | None,
) -> Float[Array, " batch"]:
    """Returns `compute_q(action)`, with the deterministic policy gradient as its gradient.

    The gradient flows only into `action`, and is clipped elementwise to `gradient_limit`, if set.
    """
    value, apply_vjp = jax.vjp(compute_q, lax.stop_gradient(action))
    (action_gradient,) = apply_vjp(jnp.ones_like(value))
    action_gradient = (
        action_gradient
        if gradient_limit is None
        else action_gradient.clip(-gradient_limit, gradient_limit)
    )
    action_delta = action - lax.stop_gradient(action)
    return lax.stop_gradient(value) + (lax.stop_gradient(action_gradient) * action_delta).sum(-1)


def compute_explained_variance(error_variance: Array, target_variance: Array) -> Float[Array, ""]:
    """Returns 1 - Var(target - prediction) / Var(target), or 0 if the target is constant."""
    return jnp.where(target_variance > 0, 1 - error_variance / target_variance, 0.0)


def compute_histogram(values: Array, root_mean_square: Array) -> Float[Array, " bins"]:
    """Returns the fraction of `values` in each of `HISTOGRAM_BINS` bins of equal width.

    The bins span `HISTOGRAM_LIMIT` times `root_mean_square` on either side of 0. The outermost bins
    also count the values beyond that range.
    """
    unit_values = (
        values.ravel()
        / jnp.where(root_mean_square > 0, root_mean_square, 1)
        / (2 * HISTOGRAM_LIMIT)
        + 0.5
    )
    bin_indices = jnp.floor(unit_values * HISTOGRAM_BINS).clip(0, HISTOGRAM_BINS - 1)
    return (jnp.arange(HISTOGRAM_BINS)[:, None] == bin_indices[None]).mean(1, dtype=jnp.float32)


def compute_min_q(values: Float[Array, "critics *batch"]) -> Float[Array, " *batch"]:
    """Returns the minimum of `values` over the critic axis."""
    # Reduced pairwise, because the gradient of `min` needs several kernels to split ties.
    return functools.reduce(lambda left, right: jnp.where(right < left, right, left), values)
