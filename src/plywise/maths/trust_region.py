"""The TRPO update (Schulman et al., 2015): a natural gradient step with backtracking."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Vector = Float[Array, " parameters"]


class TrustRegionOutput(NamedTuple):
    parameters: Vector
    divergence: Float[Array, ""]
    fraction: Float[Array, ""]
    """The accepted fraction of the full step, or 0 if the line search failed."""


def take_trust_region_step(
    compute_loss: Callable[[Vector], Array],
    compute_kl: Callable[[Vector], Array],
    parameters: Vector,
    *,
    kl_limit: float | Array,
    damping: float,
    conjugate_steps: int,
    backtracks: int,
    backtrack_rate: float,
) -> TrustRegionOutput:
    """Returns parameters that reduce `compute_loss`, with `compute_kl` at most `kl_limit`.

    `compute_kl` must be 0 at `parameters`. The direction comes from `conjugate_steps` iterations of
    conjugate gradient on its Hessian plus `damping` times the identity. The line search tries up to
    `backtracks` step sizes, each `backtrack_rate` times the previous one.
    """
    initial_loss, gradient = jax.value_and_grad(compute_loss)(parameters)
    _, apply_hessian = jax.linearize(jax.grad(compute_kl), parameters)

    def apply_damped_fisher(vector: Vector) -> Vector:
        return apply_hessian(vector) + damping * vector

    def run_cg_iteration(_: Array, carry: tuple) -> tuple:
        solution, residual, direction = carry
        fisher_direction, residual_square = apply_damped_fisher(direction), residual @ residual
        # Once the residual is 0, further iterations have no effect.
        alpha = _divide_or_zero(residual_square, direction @ fisher_direction)
        residual -= alpha * fisher_direction
        beta = _divide_or_zero(residual @ residual, residual_square)
        return solution + alpha * direction, residual, residual + beta * direction

    initial_carry = jnp.zeros_like(parameters), gradient, gradient
    natural_gradient, residual, _ = lax.fori_loop(
        0, conjugate_steps, run_cg_iteration, initial_carry
    )
    # The Fisher-vector product of the solution equals gradient - residual.
    full_step = -natural_gradient * jnp.sqrt(
        _divide_or_zero(2 * kl_limit, natural_gradient @ (gradient - residual))
    )

    def try_step_size(carry: tuple) -> tuple:
        fraction = backtrack_rate ** carry[0]
        candidate = parameters + fraction * full_step
        kl = compute_kl(candidate)
        is_accepted = (kl <= kl_limit) & (compute_loss(candidate) < initial_loss)
        return carry[0] + 1, jnp.where(is_accepted, kl, 0.0), jnp.where(is_accepted, fraction, 0.0)

    _, kl, fraction = lax.while_loop(
        lambda carry: (carry[0] < backtracks) & (carry[2] == 0),
        try_step_size,
        (jnp.float32(0),) * 3,
    )
    return TrustRegionOutput(
        jnp.where(fraction > 0, parameters + fraction * full_step, parameters), kl, fraction
    )


def _divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    return jnp.where(denominator > 0, numerator / denominator, 0.0)
