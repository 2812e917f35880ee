"""The table that stores a batch of search trees, shared by the backups of all platforms.

Node `n` of tree `b` is row `n * batch_size + b`. A row contains four blocks with one column per
action (prior, visits, Q and frontier), followed by the node's scalars.

Simulations do not descend the tree. An action's score changes only when a backup passes through its
node, so the backup also selects the best action, and stores on the parent edge the unexpanded edge
that a descent would reach (its *frontier*, `n * action_count + action`). Selecting the next leaf
therefore reads only the root.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from plywise.search.reductions import compute_argmax, compute_max, compute_sum
from plywise.search.types import Root, Step

BLOCK_COUNT, SCALAR_COUNT = 4, 7
PRIOR, VISITS, Q, FRONTIER = range(BLOCK_COUNT)
COUNT, VALUE, RAW_VALUE, REWARD, DISCOUNT, PARENT, ACTION = range(-SCALAR_COUNT, 0)

ILLEGAL_PRIOR = -1.0
"""The prior that marks an illegal action."""

MAX_INDEX = 2**24
"""Bounds row and edge indices, and keeps the float32 visit counts exact."""

INDEX_OFFSET = 2**30
"""Added to an index, it gives the bits of a normal float32, which every platform copies exactly."""

Index = Int[Array, " *trees"]
NodeTable = Float[Array, "rows columns"]
Row = Float[Array, "*trees columns"]
Scores = Float[Array, "*trees actions"]


class NodeStatistics(NamedTuple):
    """The statistics of a node that a `ScoreFunction` receives."""

    prior: Scores
    visits: Scores
    q: Scores
    total_visits: Float[Array, "*trees 1"]
    """The sum of `visits` plus 1."""
    value: Float[Array, "*trees 1"]
    raw_value: Float[Array, "*trees 1"]
    action_axis: int
    """The axis of the actions in all arrays: the last, as annotated, or the first."""


ScoreFunction = Callable[[NodeStatistics], Scores]
"""Scores a node's actions. The best legal action is selected; ties go to the lowest index.

It must reduce only over `action_axis`, because the backups pass different other axes.
"""


def encode_index(index: Index) -> Float[Array, " *trees"]:
    """Returns `index` as a table entry. A bitcast is much cheaper than a saturating conversion."""
    return lax.bitcast_convert_type(index.astype(jnp.int32) + INDEX_OFFSET, jnp.float32)


def decode_index(entry: Float[Array, " *trees"], dtype: DTypeLike = jnp.int32) -> Index:
    return lax.bitcast_convert_type(entry, dtype) - INDEX_OFFSET


def get_legal_mask(output: Root | Step) -> Bool[Array, "batch actions"]:
    """Returns the action mask of `output`. A state with no legal action allows all actions."""
    if output.action_mask is None:
        return jnp.ones(output.logits.shape, bool)
    mask = jnp.asarray(output.action_mask, bool)
    return mask | ~mask.any(-1, keepdims=True)


def get_masked_logits(output: Root | Step) -> Float[Array, "batch actions"]:
    """Returns the logits of `output`, with -inf for illegal actions and a maximum of 0."""
    # The floor keeps a legal action above the illegal ones even when its logit is -inf.
    logits = jnp.maximum(lax.stop_gradient(jnp.asarray(output.logits, jnp.float32)), -1e30)
    logits = jnp.where(get_legal_mask(output), logits, -jnp.inf)
    return logits - compute_max(logits, 1)


def compute_prior(output: Root | Step) -> Float[Array, "batch actions"]:
    """Returns the softmax over the legal actions, with `ILLEGAL_PRIOR` for the others."""
    weights = jnp.exp(get_masked_logits(output))
    return jnp.where(get_legal_mask(output), weights / compute_sum(weights, 1), ILLEGAL_PRIOR)


def mask_illegal_actions(scores: Scores, node: NodeStatistics) -> Scores:
    return jnp.where(node.prior == ILLEGAL_PRIOR, -jnp.inf, scores)


def select_best_action(scores: Scores, node: NodeStatistics) -> Index:
    return compute_argmax(mask_illegal_actions(scores, node), node.action_axis)


def count_actions(row: Row) -> int:
    return (row.shape[-1] - SCALAR_COUNT) // BLOCK_COUNT


def unpack_node(row: Row, action_axis: int = -1) -> NodeStatistics:
    """Returns the statistics in `row`, whose columns lie along `action_axis`."""
    action_axis %= row.ndim
    column_count = row.shape[action_axis]
    action_count = (column_count - SCALAR_COUNT) // BLOCK_COUNT
    blocks = [(block * action_count, action_count) for block in (PRIOR, VISITS, Q)]
    scalars = [(column_count + column, 1) for column in (COUNT, VALUE, RAW_VALUE)]
    prior, visits, q, total_visits, value, raw_value = (
        lax.slice_in_dim(row, start, start + size, axis=action_axis)
        for start, size in blocks + scalars
    )
    return NodeStatistics(prior, visits, q, total_visits, value, raw_value, action_axis)


def compute_updated_value(row: Row, leaf_return: Array) -> Float[Array, " *trees"]:
    """Returns the mean value of the node in `row` after one more return, `leaf_return`."""
    return (row[..., VALUE] * row[..., COUNT] + leaf_return) / (row[..., COUNT] + 1)


def compute_edge_return(row: Row, value: Array) -> Float[Array, " *trees"]:
    """Returns the return of the edge into the node in `row`, if that node has `value`."""
    return row[..., REWARD] + row[..., DISCOUNT] * value


def make_node_rows(
    node_index: Index | int,
    prior: Scores,
    value: Array,
    reward: Array,
    discount: Array,
    parent_row: Index,
    action: Index,
) -> Row:
    """Returns the rows of new nodes. The last four arguments describe the edges into them."""
    batch_size, action_count = prior.shape
    edges = node_index * action_count + lax.broadcasted_iota(jnp.int32, prior.shape, 1)
    parent_edge = reward, discount, encode_index(parent_row), encode_index(action)
    scalars = [jnp.ones(batch_size), value, value, *parent_edge]
    columns = [
        prior,
        jnp.zeros((batch_size, 2 * action_count)),
        encode_index(edges),
        *(x[:, None] for x in scalars),
    ]
    return jnp.concatenate([column.astype(jnp.float32) for column in columns], axis=1)


def gather_rows(array: Array, *indices: Index | int) -> Array:
    """Returns `array[indices]`, without bounds checks."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def write_rows(array: Array, new_rows: Array, first_row: Index | int) -> Array:
    """Returns `array` with `new_rows` starting at `first_row`."""
    return lax.dynamic_update_slice_in_dim(
        array, new_rows, first_row, axis=0, allow_negative_indices=False
    )


def allocate_nodes(root_rows: Array, simulations: int) -> Array:
    """Returns `root_rows`, followed by capacity for `simulations` more nodes per tree."""
    shape = ((simulations + 1) * len(root_rows), *root_rows.shape[1:])
    return write_rows(jnp.zeros(shape, root_rows.dtype), root_rows, 0)
