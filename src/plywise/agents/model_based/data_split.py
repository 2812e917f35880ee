"""Splits the rows of a fit into training and held-out rows, and samples minibatches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.agents.model_based.class_balance import MINORITY_FRACTION, ClassBalance

MAX_HELD_OUT, MAX_CALIBRATION_ROWS = 512, 2048
MIN_RARE_ROWS, RARE_HOLDOUT_EVERY, MAX_RARE_HELD_OUT = 10, 5, 128
"""With fewer than `MIN_RARE_ROWS` rows of a rare class, a classifier trains on all of them."""


class DataSplit(NamedTuple):
    """Each index array has length `capacity`, and only its first `*_count` entries are in use."""

    rows: Float[Array, "capacity columns"]
    """Inputs, targets and, for a classifier, the loss weight of each target."""
    training_indices: Int[Array, " capacity"]
    training_count: Int[Array, ""]
    held_out: Float[Array, "rows columns"]
    held_out_weights: Float[Array, " rows"]
    rare_indices: Int[Array, " capacity"] | None = None
    """The training rows that a classifier oversamples."""
    rare_count: Int[Array, ""] | None = None
    calibration: tuple[Array, Array] | None = None
    """Training rows of a classifier, and the number of valid rows that each one represents."""


def _get_held_out_offset(block_index: Array, block_size: int) -> Array:
    """Returns the pseudo-random offset of the held-out row in a block of `block_size` rows.

    A fixed offset would hold out every termination if episodes were `block_size` steps long.
    """
    hash_value = (block_index.astype(jnp.uint32) + 1) * jnp.uint32(2654435761)
    return (((hash_value ^ (hash_value >> 15)) * jnp.uint32(2246822519) >> 16) % block_size).astype(
        jnp.int32
    )


def get_held_out_indices(
    size: Array, holdout_every: int, max_count: int
) -> tuple[Array, Bool[Array, " max_count"]]:
    """Returns `max_count` evenly spaced indices of held-out rows, and a mask of those that exist.

    Every fit excludes these rows from training. `size` is the number of stored rows.
    """
    block_count, ranks = size // holdout_every, jnp.arange(max_count)
    spaced_indices = jnp.where(
        block_count > max_count, (ranks * (block_count / max_count)).astype(jnp.int32), ranks
    )
    block_index = jnp.minimum(spaced_indices, block_count - 1)
    return block_index * holdout_every + _get_held_out_offset(
        block_index, holdout_every
    ), ranks < block_count


def find_indices(is_selected: Bool[Array, " rows"]) -> tuple[Array, Array]:
    """Returns all row indices, with the selected rows first, and the number of selected rows."""
    # A sort compiles to one kernel, whereas a cumulative sum compiles to about 12.
    return jnp.argsort(~is_selected, stable=True), is_selected.sum()


def _subsample_indices(indices: Array, count: Array, population_size: Array) -> tuple[Array, Array]:
    """Returns an even subsample of `indices[:count]`, and weights with sum `population_size`."""
    ranks = jnp.arange(min(MAX_CALIBRATION_ROWS, len(indices)))
    positions = (ranks * jnp.maximum(count / len(ranks), 1)).astype(jnp.int32)
    return indices[positions], (ranks < count) * population_size / count.clip(1, len(ranks))


def split_rows(rows: Array, is_valid: Array, size: Array, holdout_every: int) -> DataSplit:
    """Splits the valid `rows`, holding out one row in each block of `holdout_every`."""
    block_size, index = holdout_every, jnp.arange(len(rows))
    is_held_out = index % block_size == _get_held_out_offset(index // block_size, block_size)
    training_indices, training_count = find_indices(is_valid & ~is_held_out)
    indices, is_present = get_held_out_indices(
        size, block_size, min(MAX_HELD_OUT, len(rows) // block_size)
    )
    is_present &= is_valid[indices]
    # Without a valid held-out row, early stopping uses training rows.
    indices = jnp.where(is_present.any(), indices, training_indices[: len(indices)])
    is_present = jnp.where(is_present.any(), is_present, index[: len(indices)] < training_count)
    weights = is_present / jnp.maximum(is_present.sum(), 1)
    return DataSplit(rows, training_indices, training_count, rows[indices], weights)


def split_classes(
    rows: Array, is_valid: Array, size: Array, holdout_every: int, balance: ClassBalance
) -> DataSplit:
    """Returns a stratified split, because evenly spaced held-out rows would miss a rare class."""
    is_rare, weights = balance.is_rare, balance.weights
    common_split = split_rows(
        jnp.column_stack([rows, weights]), is_valid & ~is_rare, size, holdout_every
    )
    indices, total_rare_count = find_indices(is_rare)
    # With fewer than `MIN_RARE_ROWS` rare rows, all are used for training and validation.
    has_few_rows, rank = total_rare_count < MIN_RARE_ROWS, jnp.arange(len(rows))
    rare_holdout_every = jnp.where(has_few_rows, 1, RARE_HOLDOUT_EVERY)
    stride = rare_holdout_every * (1 + total_rare_count // (rare_holdout_every * MAX_RARE_HELD_OUT))
    held_out_ranks = stride * jnp.arange(MAX_RARE_HELD_OUT) + rare_holdout_every - 1
    is_present = held_out_ranks < total_rare_count
    training_ranks = jnp.where(has_few_rows, rank, rank + rank // (RARE_HOLDOUT_EVERY - 1))
    rare_fraction = total_rare_count / jnp.maximum(is_valid.sum(), 1)
    # Importance weights cancel the oversampling, so that only the class weights shift the logit.
    batch_fraction = (total_rare_count > 0) * MINORITY_FRACTION
    importance_weights = jnp.where(
        is_rare, rare_fraction / batch_fraction, (1 - rare_fraction) / (1 - batch_fraction)
    )
    rare_indices = indices[training_ranks]
    rare_count = jnp.where(
        has_few_rows, total_rare_count, total_rare_count - total_rare_count // RARE_HOLDOUT_EVERY
    )
    common_count = is_valid.sum() - total_rare_count
    common_sample = _subsample_indices(
        common_split.training_indices, common_split.training_count, common_count
    )
    calibration_indices, calibration_counts = jax.tree.map(
        jnp.append, common_sample, _subsample_indices(rare_indices, rare_count, total_rare_count)
    )
    return common_split._replace(
        rows=jnp.column_stack([rows, weights * importance_weights[:, None]]),
        held_out=jnp.concatenate(
            [common_split.held_out, common_split.rows[indices[held_out_ranks]]]
        ),
        held_out_weights=jnp.concatenate(
            [
                (1 - rare_fraction) * common_split.held_out_weights,
                rare_fraction * is_present / jnp.maximum(is_present.sum(), 1),
            ]
        ),
        rare_indices=rare_indices,
        rare_count=rare_count,
        calibration=(rows[calibration_indices], calibration_counts),
    )


def sample_batch(
    split: DataSplit, bootstrap_indices: Array, batch_size: int, key: PRNGKeyArray
) -> Array:
    """Samples a minibatch. `bootstrap_indices` is a member's resample of the training indices."""
    uniform_samples = jax.random.uniform(key, (batch_size,))

    def select_indices(
        indices: Array, count: Array, low: Array | float = 0.0, high: float = 1.0
    ) -> Array:
        positions = ((uniform_samples - low) / (high - low) * count).astype(jnp.int32)
        return indices[positions.clip(0, count - 1)]

    if split.rare_indices is None or split.rare_count is None:
        return split.rows[select_indices(bootstrap_indices, split.training_count)]
    threshold = (split.rare_count > 0) * MINORITY_FRACTION
    rare_indices = select_indices(split.rare_indices, split.rare_count, high=MINORITY_FRACTION)
    common_indices = select_indices(bootstrap_indices, split.training_count, low=threshold)
    return split.rows[jnp.where(uniform_samples < threshold, rare_indices, common_indices)]
