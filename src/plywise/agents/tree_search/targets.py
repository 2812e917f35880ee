"""Training targets for MuZero's unrolled predictions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from plywise.maths.returns import compute_n_step_returns
from plywise.replay.windows import Windows


class SearchResult(NamedTuple):
    """The search statistics stored with each transition."""

    policy: Float[Array, "*batch actions"]
    value: Float[Array, " *batch"]
    """In unscaled reward units, which remain valid when the reward scale changes."""
    is_random_action: Bool[Array, " *batch"]
    """Whether a random action replaced the search's action."""
    candidates: Float[Array, "*batch actions components"] | None = None
    """The sampled actions that `policy` is defined over, or None if actions are enumerated."""


class UnrollTargets(NamedTuple):
    """Column k of `action` leads from state k to state k + 1 and causes column k of `reward`."""

    action: Shaped[Array, "batch unroll ..."]
    reward: Float[Array, "batch unroll"]
    reward_mask: Bool[Array, "batch unroll"]
    value: Float[Array, "batch unroll+1"]
    value_mask: Bool[Array, "batch unroll+1"]
    policy: Float[Array, "batch unroll+1 actions"]
    policy_mask: Bool[Array, "batch unroll+1"]
    candidates: Float[Array, "batch unroll+1 actions components"] | None


def make_targets(
    windows: Windows,
    compute_network_value: Callable[[Float[Array, "rows features"]], Float[Array, " rows"]],
    padding_actions: Shaped[Array, "batch unroll ..."],
    *,
    td_steps: int | Int[Array, "1 unroll+1"],
    discount: float,
    use_search_values: bool,
    truncate_at_random_actions: bool,
) -> UnrollTargets:
    """Returns the targets in unscaled reward units. A negative `discount` alternates players.

    After termination the state is absorbing: any action (`padding_actions`) has zero reward and
    zero next value, and there is no policy target. Steps after a truncation are masked. With
    `truncate_at_random_actions`, a return bootstraps from the search value of the state in which a
    random action was taken.
    """
    records, unroll_steps = windows.rows, padding_actions.shape[1]
    step_counts, is_terminal = windows.steps[:, None], windows.terminal[:, None]
    state_index = jnp.arange(unroll_steps + 1)[None]
    has_transition = state_index < step_counts

    def gather_steps(array: Array, step_indices: Array) -> Array:
        return array[
            jnp.arange(len(step_indices))[:, None], jnp.minimum(step_indices, array.shape[1] - 1)
        ]

    def compute_value_at(step_indices: Array) -> Array:
        return compute_network_value(
            gather_steps(records.observation, step_indices).reshape(step_indices.size, -1)
        ).reshape(step_indices.shape)

    bootstrap_index = jnp.minimum(state_index + td_steps, step_counts)
    if use_search_values:
        # No search ran on a truncated episode's final observation.
        search_value = gather_steps(records.extras.value, bootstrap_index)
        is_final = gather_steps(records.final, bootstrap_index)
        bootstrap_value = lax.cond(
            is_final.any(),
            lambda: jnp.where(is_final, compute_value_at(step_counts), search_value),
            lambda: search_value,
        )
    else:
        bootstrap_value = compute_value_at(bootstrap_index)
    bootstrap_value = jnp.where(
        is_terminal & (bootstrap_index == step_counts), 0.0, bootstrap_value
    )
    if truncate_at_random_actions:
        step_indices = jnp.arange(records.reward.shape[1])[None, None]
        is_future_random = records.extras.is_random_action[:, None] & (
            step_indices >= state_index[..., None]
        )
        first_random_index = jnp.where(
            is_future_random, step_indices, bootstrap_index[..., None]
        ).min(-1)
        bootstrap_value = jnp.where(
            first_random_index < bootstrap_index,
            gather_steps(records.extras.value, first_random_index),
            bootstrap_value,
        )
        bootstrap_index = jnp.minimum(first_random_index, bootstrap_index)

    has_action = has_transition[:, :-1].reshape(
        padding_actions.shape[:2] + (1,) * (padding_actions.ndim - 2)
    )
    candidates = records.extras.candidates
    return UnrollTargets(
        action=jnp.where(has_action, records.action[:, :unroll_steps], padding_actions),
        reward=jnp.where(has_transition[:, :-1], records.reward[:, :unroll_steps], 0.0),
        reward_mask=has_transition[:, :-1] | is_terminal,
        value=compute_n_step_returns(records.reward, bootstrap_index, bootstrap_value, discount),
        value_mask=((state_index <= step_counts) & (step_counts > 0)) | is_terminal,
        policy=records.extras.policy[:, : unroll_steps + 1],
        policy_mask=has_transition,
        candidates=None if candidates is None else candidates[:, : unroll_steps + 1],
    )
