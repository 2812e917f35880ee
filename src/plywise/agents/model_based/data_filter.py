"""Detects the real transitions that must not be fitted unmodified: outliers and placeholders.

A placeholder is the next observation of a terminated step that the dynamics did not produce, such
as zeros, the previous observation or the first observation of the next episode.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plywise.agents.model_based.options import MIN_TRANSITIONS
from plywise.maths.running_statistics import merge_moments
from plywise.replay.transition_buffer import StepBatch

OUTLIER_DISTANCE = 10.0
"""An outlier is farther than this from its `ValueRange`, in widths of that range."""
REWARD_DISTANCE, MAX_EPISODE_FACTOR = 100.0, 100.0
"""The distance, in range widths, within which a reward that occurs only once is valid.

A terminal reward may represent a whole episode, so for it the distance is multiplied by the mean
episode length, up to `MAX_EPISODE_FACTOR`.
"""
MIN_OBSERVATION_RANK, MAX_OBSERVATION_RANK, ROWS_PER_RANK = 5, 32, 250
"""The ranks count each observation twice, as `next_observation` and as `observation`."""
DISCONTINUITY_RESIDUAL, MIN_RESIDUAL, MIN_DISCONTINUITY_FRACTION = 6.0, 0.05, 0.25
RIDGE = 1e-4


class ValueRange(NamedTuple):
    """The range of each column without its few most extreme values. [0, 0] has no outliers."""

    low: Float[Array, "*columns"]
    high: Float[Array, "*columns"]

    @classmethod
    def from_values(
        cls, values: Float[Array, "rows columns"], is_valid: Bool[Array, " rows"], rank: Array | int
    ) -> Self:
        """Returns the range from the `rank`-th smallest to the `rank`-th largest valid value."""
        signed_values = jnp.where(is_valid[None], jnp.concatenate([-values.T, values.T]), -jnp.inf)
        largest_values, _ = jax.lax.top_k(signed_values, min(MAX_OBSERVATION_RANK, len(values)))
        negated_low, high = jnp.split(largest_values[:, rank - 1], 2)
        return cls(-negated_low, high)

    @property
    def width(self) -> Float[Array, "*columns"]:
        """`high - low` or, for a constant column, its magnitude."""
        return jnp.where(self.high > self.low, self.high - self.low, jnp.abs(self.high))

    def clip_outliers(self, values: Float[Array, "rows *columns"]) -> Array:
        """Clips only the outliers in `values`, to [`low - width`, `high + width`]."""
        low, high, width = self.low[None], self.high[None], self.width[None]
        distance = jnp.maximum(low - values, values - high)
        is_outlier = (distance > OUTLIER_DISTANCE * width) & (width > 0)
        return jnp.where(is_outlier, values.clip(low - width, high + width), values)

    def has_outlier(self, values: Float[Array, "rows columns"]) -> Bool[Array, " rows"]:
        return (self.clip_outliers(values) != values).any(1)


def compute_reward_range(
    rewards: Float[Array, " rows"],
    terminated: Bool[Array, " rows"],
    is_filled: Bool[Array, " rows"],
) -> ValueRange:
    """Returns the range of `rewards` where `is_filled`, excluding an isolated outlier."""
    recurring_range = ValueRange.from_values(rewards[:, None], is_filled, 2)
    episode_length = is_filled.sum() / jnp.maximum((terminated & is_filled).sum(), 1)
    episode_factor = jnp.where(terminated, jnp.minimum(episode_length, MAX_EPISODE_FACTOR), 1)
    distance = jnp.maximum(recurring_range.low - rewards, rewards - recurring_range.high)
    is_inlier = (distance <= REWARD_DISTANCE * episode_factor * recurring_range.width) | (
        recurring_range.width == 0
    )
    low, high = ValueRange.from_values(rewards[:, None], is_filled & is_inlier, 1)
    return ValueRange(low[0], high[0])


class Dataset(NamedTuple):
    steps: StepBatch
    """Rewards are clipped, and each placeholder is replaced by the step's `observation`."""
    size: Int[Array, ""]
    is_valid: Bool[Array, " rows"]
    """Whether the row is among the first `size`, and has no outlier in an observation."""
    is_placeholder: Bool[Array, " rows"]
    observation_range: ValueRange
    reward_range: ValueRange

    @property
    def dynamics_mask(self) -> Bool[Array, " rows"]:
        """The valid rows, without placeholders if at least `MIN_TRANSITIONS` rows remain."""
        is_exact = self.is_valid & ~self.is_placeholder
        return jnp.where(is_exact.sum() < MIN_TRANSITIONS, self.is_valid, is_exact)


def is_substituted(steps: StepBatch) -> Bool[Array, " rows"]:
    """Returns whether a step terminated with a `next_observation` of zeros or `observation`."""
    is_repeated = (steps.next_observation == steps.observation).all(1)
    return steps.terminated & (is_repeated | (steps.next_observation == 0).all(1))


def _solve_positive_definite(
    matrix: Float[Array, "size size"], targets: Float[Array, "size outputs"]
) -> Float[Array, "size outputs"]:
    """Solves `matrix @ x = targets` by Gauss-Jordan elimination, which needs no pivoting here.

    On a CPU, lowering a LAPACK solver imports SciPy, which takes longer than compiling this loop.
    """
    size = len(matrix)

    def eliminate_column(index: Array, rows: Array) -> Array:
        pivot_row = rows[index][None] / rows[index, index]
        is_pivot = (jnp.arange(size) == index)[:, None]
        return jnp.where(is_pivot, pivot_row, rows - rows[:, index][:, None] * pivot_row)

    return jax.lax.fori_loop(0, size, eliminate_column, jnp.hstack([matrix, targets]))[:, size:]


def _fit_linear_dynamics(
    inputs: Array, deltas: Array, is_training: Array
) -> tuple[Array, Bool[Array, " rows"]]:
    """Returns the deltas that least squares predicts, and which rows have a large residual."""
    row_count, mask = jnp.maximum(is_training.sum(), 1), is_training[:, None]
    columns = jnp.column_stack([inputs, deltas])
    zeros = jnp.zeros(columns.shape[1])
    mean, variance = (x[None] for x in merge_moments(zeros, zeros, columns, jnp.float32(1), mask))
    std = jnp.maximum(jnp.sqrt(variance), 1e-6 * jnp.abs(mean) + 1e-30)
    standardised_columns = ((columns - mean) / std).clip(-1e4, 1e4)
    input_count, training_rows = inputs.shape[1], jnp.where(mask, standardised_columns, 0)
    covariance = training_rows[:, :input_count].T @ training_rows / row_count
    gram, cross_covariance = jnp.split(covariance, [input_count], axis=1)
    weights = _solve_positive_definite(gram + RIDGE * jnp.eye(input_count), cross_covariance)
    predicted_deltas = standardised_columns[:, :input_count] @ weights
    squared_errors = ((standardised_columns[:, input_count:] - predicted_deltas) ** 2).clip(
        max=1e12
    )
    variance = squared_errors.sum(0, where=mask, keepdims=True) / row_count + MIN_RESIDUAL**2
    is_discontinuity = (squared_errors > DISCONTINUITY_RESIDUAL**2 * variance).any(1) & (
        row_count > 4 * input_count
    )
    return mean[:, input_count:] + std[:, input_count:] * predicted_deltas, is_discontinuity


def filter_steps(
    steps: StepBatch, size: Array, inputs: Array, functions: Mapping[str, Callable[..., Array]]
) -> Dataset:
    """Returns the first `size` rows of `steps` with their outliers and placeholders marked.

    `inputs` are the transition model's inputs, and `functions` are the custom components by name.
    """
    observation, next_observation = steps.observation, steps.next_observation
    is_filled = jnp.arange(len(observation)) < size
    is_nonterminal = is_filled & ~steps.terminated
    observation_range = ValueRange.from_values(
        jnp.concatenate([observation, next_observation]),
        jnp.concatenate(
            [
                is_filled,
                jnp.where(is_nonterminal.sum() < MIN_TRANSITIONS, is_filled, is_nonterminal),
            ]
        ),
        jnp.minimum(MIN_OBSERVATION_RANK + size // ROWS_PER_RANK, MAX_OBSERVATION_RANK),
    )
    reward_range = compute_reward_range(steps.reward, steps.terminated, is_filled)
    next_is_outlier = observation_range.has_outlier(next_observation)
    is_valid = is_filled & ~observation_range.has_outlier(observation)
    is_valid &= steps.terminated | ~next_is_outlier
    is_terminal = is_valid & steps.terminated

    deltas, is_discontinuity = _fit_linear_dynamics(
        inputs, next_observation - observation, is_valid & is_nonterminal
    )
    # True dynamics have occasional large residuals, whereas placeholders have them systematically.
    is_discontinuity &= (
        is_discontinuity & is_terminal
    ).sum() > MIN_DISCONTINUITY_FRACTION * is_terminal.sum()
    is_placeholder = is_substituted(steps) | is_discontinuity
    for name, outcome in (("reward", steps.reward), ("termination", 1.0 * steps.terminated)):
        if function := functions.get(name):
            # `next_observation` is not a placeholder if the function needs it to reproduce the
            # outcome.
            stored_matches, extrapolated_matches = (
                jnp.isclose(1.0 * function(observation, steps.action, candidate), outcome, 1e-3, 0)
                for candidate in (next_observation, observation + deltas)
            )
            is_placeholder &= ~stored_matches | extrapolated_matches
    is_placeholder = is_terminal & (is_placeholder | next_is_outlier)
    steps = steps._replace(
        reward=reward_range.clip_outliers(steps.reward),
        next_observation=jnp.where(is_placeholder[:, None], observation, next_observation),
    )
    return Dataset(steps, size, is_valid, is_placeholder, observation_range, reward_range)
