"""Bootstrapped returns."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int


def compute_n_step_returns(
    rewards: Float[Array, "batch time"],
    stop: Int[Array, "batch starts"],
    stop_value: Float[Array, "batch starts"],
    discount: float,
) -> Float[Array, "batch starts"]:
    """Returns the n-step return from each start index k.

    G_k = sum(discount ** (t - k) * rewards[t] for k <= t < stop[k]) + discount ** (stop[k] - k) *
    stop_value[k].

    If two players alternate, a negative `discount` gives the return of the player who acts at k.
    """
    step_count, start_count = rewards.shape[1], stop.shape[1]
    discount_powers = jnp.array([discount**n for n in range(step_count + 1)], jnp.float32)
    step, start = jnp.arange(step_count)[None, None, :], jnp.arange(start_count)[None, :, None]
    is_included = (step >= start) & (step < stop[..., None])
    terms = jnp.where(
        is_included, discount_powers[jnp.maximum(step - start, 0)] * rewards[:, None, :], 0.0
    )
    return terms.sum(-1) + discount_powers[jnp.maximum(stop - start[..., 0], 0)] * stop_value


def compute_n_step_weights(
    step_counts: Int[Array, " batch"], n_step: int, discount: float
) -> tuple[Float[Array, "n_step batch"], Bool[Array, "n_step batch"]]:
    """Returns the reward weights of transitions of k = `step_counts` steps, and their last steps.

    The weight of step i is discount ** i if i < k, and otherwise 0. k is clipped to [1, `n_step`].
    """
    step_indices, step_counts = np.arange(n_step)[:, None], step_counts.clip(1, n_step)[None]
    weights = jnp.where(step_indices < step_counts, discount**step_indices, 0.0)
    return weights, step_indices == step_counts - 1


def compute_gae(
    reward: Float[Array, "time envs"],
    value: Float[Array, "time envs"],
    next_value: Float[Array, "time envs"],
    terminated: Bool[Array, "time envs"],
    truncated: Bool[Array, "time envs"],
    *,
    discount: float,
    gae_lambda: float,
) -> Float[Array, "time envs"]:
    """Returns generalised advantage estimates (Schulman et al., 2016).

    A_t = td_error_t + discount * gae_lambda * A_(t+1). With `gae_lambda=1`, this is the
    bootstrapped return minus `value`. Both `terminated` and `truncated` end the sum, but only
    `terminated` stops bootstrapping from `next_value`.
    """
    td_errors = compute_td_target(reward, next_value, terminated, discount) - value
    trace_decay = jnp.where(terminated | truncated, 0.0, discount * gae_lambda)

    def accumulate_advantage(
        next_advantage: Array, step_inputs: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        advantage = step_inputs[0] + step_inputs[1] * next_advantage
        return advantage, advantage

    return lax.scan(
        accumulate_advantage, jnp.zeros_like(td_errors[0]), (td_errors, trace_decay), reverse=True
    )[1]


def compute_lambda_returns(
    reward: Float[Array, "time envs"],
    next_value: Float[Array, "time envs"],
    terminated: Bool[Array, "time envs"],
    truncated: Bool[Array, "time envs"],
    *,
    discount: float,
    trace_lambda: float,
) -> Float[Array, "time envs"]:
    """Returns G_t = reward_t + discount * ((1 - lambda) * next_value_t + lambda * G_(t+1)).

    At a truncation and at the last step, `next_value` replaces G_(t+1). At a termination, G_t is
    the reward.
    """
    # A lambda-return is a value plus its advantage, for any value at an episode's first step.
    value = jnp.pad(jnp.where(terminated, 0.0, next_value)[:-1], ((1, 0), (0, 0)))
    return value + compute_gae(
        reward, value, next_value, terminated, truncated, discount=discount, gae_lambda=trace_lambda
    )


def compute_td_target(
    reward: Array, next_value: Array, terminated: Array, discount: float
) -> Array:
    """Returns reward + discount * next_value, or `reward` where `terminated`, without gradient."""
    return lax.stop_gradient(reward + discount * jnp.where(terminated, 0.0, next_value))
