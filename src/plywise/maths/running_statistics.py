"""Running statistics of observations and rewards that an isolated outlier cannot dominate.

On ordinary data they are the exact mean and variance. Two rules handle outliers:

- Each new sample is winsorised to a radius around the mean. A value that recurs widens the radius
  each time, so rare values and lasting changes of scale are eventually not clipped.
- No radius exists before a feature first varies. Each of its first `CHECK_COUNT` varying updates
  therefore compares the history with the new batch, and discards a history of a far larger scale.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from plywise.core.devices import prevent_fusion
from plywise.core.pytree import fuse_into_one_kernel

NORMALISED_LIMIT = 10.0
"""Largest normalised magnitude, and smallest winsorising radius, in standard deviations."""
MAX_RADIUS = 30.0
"""For observations, in standard deviations. Outliers rarer than 1 in 900 never accumulate."""
MAX_MAGNITUDE = 1e15
"""Samples saturate here, so that sums of their squares are finite in float32."""
CHECK_COUNT = 16
"""The number of initial varying updates in which a feature's history may be discarded."""
OFFSET_RATIO = 4.0
"""Subtraction of the mean reward starts at this ratio of |mean| to std, and is complete at 2x."""
OFFSET_SAMPLE_COUNT = 4096
"""A smaller sample may come from one episode, and needs a proportionally larger ratio."""
MAX_SCALE_DROP = 8.0
"""The reward scale falls by more than this in one update only if an outlier was discarded."""


def get_adaptive_rate(count: Array, speed: float) -> Array:
    """Returns the weight of the sample with zero-based index `count`. `speed=1` gives the mean."""
    return speed / (count + speed)


def _get_last_row(rows: Array, mask: Array | None) -> Array:
    """Returns each column's last entry where `mask` is true, or 0 if there is none."""
    if mask is None:
        return rows[-1]
    indices = jnp.where(mask, lax.broadcasted_iota(jnp.int32, rows.shape, 0), -1)
    return jnp.where(mask & (indices == indices.max(0, keepdims=True)), rows, 0).sum(0)


def compute_moments(rows: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Returns the mean and variance over axis 0. Both are exact for a constant column."""
    pivot = _get_last_row(rows, mask)
    count = len(rows) if mask is None else jnp.maximum(mask.sum(0), 1)

    def compute_mean(values: Array) -> Array:
        return (values if mask is None else jnp.where(mask, values, 0)).sum(0) / count

    differences = rows - pivot[None]
    shift = compute_mean(differences)
    return pivot + shift, compute_mean((differences - shift[None]) ** 2)


def mix_moments(
    old_moments: tuple[Array, Array], new_moments: tuple[Array, Array], weight: Array
) -> tuple[Array, Array]:
    """Returns the (mean, variance) of a mixture in which `new_moments` has this `weight`."""
    shift = new_moments[0] - old_moments[0]
    return old_moments[0] + weight * shift, (1 - weight) * (
        old_moments[1] + weight * shift**2
    ) + weight * new_moments[1]


def merge_moments(
    mean: Array, variance: Array, rows: Array, weight: Array, mask: Array | None = None
) -> tuple[Array, Array]:
    """Returns the mean and variance of a mixture in which `rows` have the fraction `weight`.

    Nothing is winsorised, so `rows` must derive from normalised or clipped values.
    """
    return mix_moments((mean, variance), compute_moments(rows, mask), weight)


def update_in_chunks[State, Rows](
    update: Callable[[State, Rows], State], state: State, rows: Rows
) -> State:
    """Applies `update` to interleaved chunks of `rows`, a pytree, along its first axis.

    Outlier detection compares batches, so it would fail on a dataset added as one batch.
    """
    remainder = len(jax.tree.leaves(rows)[0]) % CHECK_COUNT
    chunks = jax.tree.map(
        lambda x: (
            x[remainder:].reshape(len(x) // CHECK_COUNT, CHECK_COUNT, *x.shape[1:]).swapaxes(0, 1)
        ),
        rows,
    )
    state, _ = lax.scan(lambda carry, chunk: (update(carry, chunk), None), state, chunks)
    return update(state, jax.tree.map(lambda x: x[:remainder], rows)) if remainder else state


class Normaliser(NamedTuple):
    """Standardises each feature by its running mean and variance."""

    sample_count: Float[Array, "..."]
    """The sample count: a scalar, or one per feature if updates have a mask."""
    mean: Float[Array, "*features"]
    variance: Float[Array, "*features"]
    last_value: Float[Array, "*features"]
    varying_count: Float[Array, "*features"]
    """The sample count of updates in which the feature varied. `MAX_MAGNITUDE` disables discarding.
    """

    @classmethod
    def init(cls, shape: int | tuple[int, ...], *, masked: bool = False) -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros if masked else jnp.float32(0), zeros, zeros + 1, zeros, zeros)

    @property
    def std(self) -> Float[Array, "*features"]:
        # The floor is relative, so that features with tiny units remain distinguishable, while the
        # rounding error of a large constant is not amplified.
        return jnp.maximum(jnp.sqrt(self.variance), 1e-5 * jnp.abs(self.mean) + 1e-12)

    @property
    def radius(self) -> Float[Array, "*features"]:
        """The largest distance from the mean at which a new sample is not clipped."""
        radius = self.std * jnp.sqrt(self.sample_count).clip(NORMALISED_LIMIT, MAX_RADIUS)
        return jnp.where((self.sample_count > 0) & (self.variance > 0), radius, jnp.inf)

    def update_statistics(
        self, rows: Float[Array, "rows *features"], mask: Array | None = None
    ) -> Self:
        """Adds the entries of `rows` where `mask`, which has the same shape, is true."""
        return self.add_clipped(self.clip_outliers(rows, self.radius), mask)[0]

    def clip_outliers(self, rows: Array, radius: Array) -> Array:
        return _winsorise_rows(rows, self.mean, radius)

    def add_clipped(
        self,
        rows: Array,
        mask: Array | None = None,
        *,
        constants_have_scale: bool = False,
        may_discard: Array | bool = True,
    ) -> tuple[Self, Bool[Array, "*features"]]:
        """Adds winsorised `rows`. Also returns the features whose history was discarded.

        With `constants_have_scale`, a constant's magnitude is used as its standard deviation.
        """
        batch_count = jnp.float32(len(rows) if mask is None else mask.sum(0))
        weight, batch_moments = (
            batch_count / jnp.maximum(self.sample_count + batch_count, 1),
            compute_moments(rows, mask),
        )
        merged_moments = mix_moments((self.mean, self.variance), batch_moments, weight)
        # The statistics that would result if every earlier sample had equalled the last.
        restarted_moments = mix_moments(
            (self.last_value, jnp.zeros_like(self.variance)), batch_moments, weight
        )
        square_scale = (
            _get_square_scale(*restarted_moments) if constants_have_scale else restarted_moments[1]
        )
        # A constant batch varies too if one update's outliers cannot explain its distance from
        # the mean, as with a goal that changes between episodes.
        is_displaced = (
            batch_moments[0] - merged_moments[0]
        ) ** 2 * self.sample_count > 4 * batch_count * merged_moments[1]
        varying_count = self.varying_count + batch_count * ((square_scale > 0) | is_displaced)
        is_checked = (
            (square_scale > 0) & (batch_count > 0) & (varying_count <= CHECK_COUNT * batch_count)
        )
        # Standard deviations must differ by a factor of 100, or 10 given 100 rows or more.
        divisor = jnp.maximum(batch_count, 1)
        ratio = varying_count / divisor * jnp.maximum(1e4 / divisor, 100)
        is_discarded = may_discard & is_checked & (merged_moments[1] > ratio * square_scale)
        mean, variance = (
            jnp.where(is_discarded, *x) for x in zip(restarted_moments, merged_moments, strict=True)
        )
        last_value = jnp.where(batch_count > 0, _get_last_row(rows, mask), self.last_value)
        *fields, is_discarded = fuse_into_one_kernel(
            (mean, variance, last_value, varying_count, is_discarded)
        )
        return type(self)(self.sample_count + batch_count, *fields), is_discarded

    def add_exact(self, rows: Array) -> Self:
        """Adds `rows` without clipping. Use for values that cannot be outliers, such as bytes."""
        unchecked_normaliser = self._replace(varying_count=jnp.full_like(self.mean, MAX_MAGNITUDE))
        return unchecked_normaliser.add_clipped(rows.astype(jnp.float32))[0]

    def tile_features(self, repeat_count: int) -> Self:
        """Returns the statistics of rows that repeat the features `repeat_count` times."""
        return type(self)(
            self.sample_count, *(jnp.tile(values, repeat_count) for values in self[1:])
        )

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        """Returns (x - mean) / std, clipped to magnitude `NORMALISED_LIMIT`."""
        mean, scale = (jnp.broadcast_to(row, x.shape) for row in (self.mean, 1 / self.std))
        return jnp.clip((x - mean) * scale, -NORMALISED_LIMIT, NORMALISED_LIMIT)


def _winsorise_rows(rows: Array, mean: Array, radius: Array) -> Array:
    low, high = (x.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) for x in (mean - radius, mean + radius))
    # Without the barrier, XLA recomputes the bounds in each kernel that reads the result.
    return prevent_fusion(jnp.clip(rows, low[None], high[None]))


def _is_varying(mean: Array, variance: Array) -> Array:
    """Returns whether `variance` exceeds the rounding error of `mean`."""
    return variance > (1e-6 * mean) ** 2


def _get_square_scale(mean: Array, variance: Array) -> Array:
    return jnp.where(_is_varying(mean, variance), variance, mean**2)


class RewardTransform(NamedTuple):
    """Maps rewards and values to a critic's units: value = `value_offset` + `scale` * output."""

    scale: Float[Array, ""]
    """The root mean square of the shifted rewards, or 1 while all have been 0."""
    step_offset: Float[Array, ""]
    """Subtracted from the reward of a step that does not terminate."""
    value_offset: Float[Array, ""]
    """Subtracted from the reward of a step that terminates, and thereby from every value."""
    is_known: Bool[Array, ""]
    """Whether `scale` comes from data."""

    @classmethod
    def from_multiplier(cls, multiplier: float) -> Self:
        return cls(jnp.float32(1 / multiplier), jnp.float32(0), jnp.float32(0), jnp.bool_(True))

    def shift_rewards(self, rewards: Array, terminated: Array) -> Array:
        """Returns `rewards` shaped by a constant potential, which preserves all advantages."""
        return rewards - jnp.where(terminated, self.value_offset, self.step_offset)

    def get_correction(self, previous: Self) -> tuple[Array, Array]:
        """Returns the factor and the shift that convert outputs in `previous` units to these.

        Both are 0 after an outlier was discarded, as outputs fitted to it are meaningless.
        """
        factor = previous.scale / self.scale
        shift = (previous.value_offset - self.value_offset) / self.scale
        is_valid = factor < MAX_SCALE_DROP
        return (
            jnp.where(previous.is_known, jnp.where(is_valid, factor, 0.0), 1.0),
            jnp.where(previous.is_known & is_valid, shift, 0.0),
        )


class RewardStatistics(NamedTuple):
    """The scale, offset and range of all rewards so far.

    A reward is winsorised only the first time that its magnitude occurs, to a radius at which it
    at most doubles the mean square. From the second update that reaches it, it is not clipped.
    """

    moments: Normaliser
    termination_rate: Float[Array, ""]
    clipped_range: Float[Array, " 2"]
    """The lowest and highest reward after winsorising."""
    recurring_range: Float[Array, " 2"]
    """The range that two updates have reached. One outlier does not widen it."""
    raw_bounds: Float[Array, "2 2"]
    """Rows of (-min, max) of the unclipped rewards: over all updates, then as reached by two."""

    @classmethod
    def init(cls) -> Self:
        moments = Normaliser.init(())._replace(variance=jnp.float32(0))
        zero_range = jnp.zeros(2, jnp.float32)
        return cls(
            moments,
            jnp.float32(0),
            zero_range,
            zero_range,
            jnp.full((2, 2), -MAX_MAGNITUDE, jnp.float32),
        )

    @property
    def root_mean_square(self) -> Float[Array, ""]:
        return jnp.sqrt(self.moments.mean**2 + self.moments.variance)

    @property
    def largest_magnitude(self) -> Float[Array, ""]:
        """The largest magnitude in `recurring_range`. It is 0 while all rewards have been 0."""
        return jnp.abs(self.recurring_range).max()

    def _get_mean_hazard(self, discount: float) -> Array:
        """Returns the mean of 1 - discount * (1 - terminated), the inverse effective horizon."""
        return 1 - discount + discount * self.termination_rate

    def get_transform(self, discount: float, min_scale: float = 0.0) -> RewardTransform:
        """Returns the units for a critic. `min_scale` is added to the scale in quadrature.

        The offsets are 0 unless the mean far exceeds all variation, including that which
        terminations cause in the shifted rewards.
        """
        mean, variance, termination_rate = (
            self.moments.mean,
            self.moments.variance,
            self.termination_rate,
        )
        hazard = self._get_mean_hazard(discount)
        mean_value = jnp.where(hazard > 0, mean / jnp.where(hazard > 0, hazard, 1), 0.0)
        termination_std = (
            discount
            * jnp.abs(mean_value)
            * jnp.sqrt(termination_rate * (1 - termination_rate).clip(0))
        )
        ratio = jnp.abs(mean) / jnp.sqrt(variance + termination_std**2 + 1e-36)
        ratio *= jnp.minimum(self.moments.sample_count / OFFSET_SAMPLE_COUNT, 1)
        offset_fraction = jnp.where(
            _is_varying(mean, variance), (ratio / OFFSET_RATIO - 1).clip(0, 1), 0
        )
        residual = ((1 - offset_fraction) * mean) ** 2 + (offset_fraction * termination_std) ** 2
        scale = jnp.sqrt(variance + residual + min_scale**2)
        step_offset = offset_fraction * jnp.where(hazard > 0, (1 - discount) * mean_value, mean)
        return fuse_into_one_kernel(
            RewardTransform(
                jnp.where(scale > 0, scale, 1.0),
                step_offset,
                offset_fraction * mean_value,
                scale > 0,
            )
        )

    def update_statistics(
        self, rewards: Array, terminated: Array, discount: float, mask: Array | None = None
    ) -> Self:
        """Adds `rewards` where `mask` is true. All three arrays have the same shape."""
        old_moments, terminated = self.moments, terminated.ravel()
        rewards = rewards.ravel().clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        mask = None if mask is None else mask.ravel()
        is_valid = jnp.ones_like(terminated) if mask is None else mask
        # With the lower bound negated, both bounds are maxima.
        signs = jnp.float32([-1, 1])

        def get_bounds(values: Array) -> Array:
            signed_values = signs[:, None] * values[None]
            return signed_values.max(1, where=is_valid[None], initial=-MAX_MAGNITUDE)

        (extremes, recurring_extremes), batch_extremes = self.raw_bounds, get_bounds(rewards)
        recurring_extremes = jnp.maximum(recurring_extremes, jnp.minimum(extremes, batch_extremes))
        transform, signed_mean = self.get_transform(discount), signs * old_moments.mean
        radius = jnp.maximum(
            transform.scale * jnp.sqrt(jnp.maximum(old_moments.sample_count, NORMALISED_LIMIT**2)),
            NORMALISED_LIMIT * (signs * self.recurring_range - signed_mean).max(),
        )
        radius = jnp.where(transform.is_known, radius, jnp.inf)
        # A sparse terminal reward often represents a whole episode, and is proportionally larger.
        terminal_factor = lax.rsqrt(jnp.maximum(self._get_mean_hazard(discount), 0.01))
        radius *= jnp.where(terminated, terminal_factor, 1.0)
        lower_radius, upper_radius = 2 * (extremes - signed_mean)
        clipped_rewards = rewards.clip(
            old_moments.mean - jnp.maximum(radius, lower_radius),
            old_moments.mean + jnp.maximum(radius, upper_radius),
        )
        # Otherwise XLA recomputes the bounds in each kernel that reads the clipped rewards.
        clipped_rewards = prevent_fusion(clipped_rewards)
        extremes = jnp.maximum(extremes, batch_extremes)
        distances = (
            jnp.stack([extremes, recurring_extremes]) - (signs * old_moments.last_value)[None]
        ).max(1)
        moments, is_discarded = old_moments.add_clipped(
            clipped_rewards,
            mask,
            constants_have_scale=True,
            may_discard=distances[0] > NORMALISED_LIMIT * distances[1],
        )
        termination_rate = self.termination_rate
        termination_rate += (is_valid * (terminated - termination_rate)).sum() / jnp.maximum(
            moments.sample_count, 1
        )

        batch_bounds = get_bounds(clipped_rewards)
        last_bounds = jnp.where(
            old_moments.sample_count > 0, signs * old_moments.last_value, -jnp.inf
        )
        initial_bounds = jnp.maximum(batch_bounds, last_bounds)
        is_initial = (is_discarded | ~transform.is_known) & is_valid.any()
        bounds = jnp.maximum(signs * self.clipped_range, batch_bounds), signs * self.recurring_range
        clipped_range, recurring_range = (
            signs * jnp.maximum(jnp.where(is_initial, initial_bounds, x), recurring_extremes)
            for x in bounds
        )
        raw_bounds = jnp.stack([extremes, recurring_extremes])
        fields = fuse_into_one_kernel(
            (termination_rate, clipped_range, recurring_range, raw_bounds)
        )
        return type(self)(moments, *fields)

    def clip_rewards(self, rewards: Array, min_scale: float = 0.0) -> Array:
        """Clips outliers in `rewards`, but no reward that `update_statistics` left unclipped.

        The margin includes model-generated rewards, and bonuses of about `min_scale`.
        """
        (low, high), moments = self.clipped_range, self.moments
        margin = NORMALISED_LIMIT * (
            jnp.sqrt(_get_square_scale(moments.mean, moments.variance)) + min_scale
        )
        margin = jnp.where(margin > 0, margin, MAX_MAGNITUDE)
        return rewards.clip(low - margin, high + margin)
