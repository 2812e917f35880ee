"""The backup for accelerators, which updates every node on every leaf's path at once.

A loop whose trip count depends on data makes a GPU wait for the host in each iteration. Here each
path instead has one entry per simulation, the greatest possible depth, so there is no depth limit.

A path is assembled with two gathers. With `stride` near the square root of the simulation count,
each node stores its `stride` nearest ancestors, and every `stride`-th one beyond them. Storing
complete paths would need memory quadratic in the simulation count.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from plywise.search import tree
from plywise.search.tree import Index, NodeTable, ScoreFunction

AncestorTable = Float[Array, "rows 2 3 stride"]
"""For each node, the fields of a `Path` at distances `i` (NEAR) and `i * stride` (FAR)."""
NEAR, FAR = range(2)

SHALLOW_DEPTH = 32
MAX_UNCONDITIONAL_SCORES = 2**23
"""Above this many action scores per simulation, a branch skips the levels beyond `SHALLOW_DEPTH`
whenever no path reaches them. The branch waits for the host, so small searches do without it."""


class Path(NamedTuple):
    """The ancestors of a node by distance, starting with the node. The root repeats at the end.

    A return `g` at the node is the return `reward + discount * g` at the ancestor.
    """

    row: Float[Array, "*batch levels"]
    """Encoded by `tree.encode_index`."""
    reward: Float[Array, "*batch levels"]
    discount: Float[Array, "*batch levels"]


def init_ancestors(batch_size: int, simulations: int) -> AncestorTable:
    stride = math.isqrt(simulations) + 1
    rows = tree.encode_index(jnp.arange(batch_size))
    fields = jnp.stack(Path(rows, jnp.zeros_like(rows), jnp.ones_like(rows)), axis=1)
    root_ancestors = jnp.broadcast_to(fields[:, None, :, None], (batch_size, 2, 3, stride))
    return tree.allocate_nodes(root_ancestors, simulations)


def _compose_paths(path: Path, reward: Array, discount: Array) -> Path:
    """Returns `path` relative to a descendant whose return `g` is `reward + discount * g` there."""
    return Path(path.row, path.reward + path.discount * reward, path.discount * discount)


def _prepend_level(first_level: Array | float, levels: Array) -> Array:
    """Returns `levels`, [batch, levels], shifted by one level, with `first_level` at index 0."""
    first_column = jnp.full((len(levels), 1), first_level, levels.dtype)
    return jnp.concatenate([first_column, levels[:, :-1]], axis=1)


def _get_leaf_paths(ancestors: AncestorTable, leaves: tree.Row, first_row: Index) -> Path:
    """Returns the paths of the new nodes `leaves`, with `stride ** 2` levels."""
    batch_size = len(leaves)
    parent_rows = tree.decode_index(leaves[:, tree.PARENT])
    far_path = Path(*jnp.unstack(tree.gather_rows(ancestors, parent_rows, FAR), axis=1))
    near_path = Path(
        *jnp.unstack(tree.gather_rows(ancestors, tree.decode_index(far_path.row), NEAR), axis=2)
    )
    far_path = _compose_paths(
        far_path, leaves[:, tree.REWARD, None], leaves[:, tree.DISCOUNT, None]
    )
    parent_path = _compose_paths(
        near_path, far_path.reward[..., None], far_path.discount[..., None]
    )
    leaf_rows = tree.encode_index(first_row + jnp.arange(batch_size)[:, None])
    leaf_level: list[Array | float] = [leaf_rows, 0.0, 1.0]
    return Path(
        *(
            _prepend_level(first_level, levels.reshape(batch_size, -1))
            for first_level, levels in zip(leaf_level, parent_path, strict=True)
        )
    )


def _find_frontiers(
    score_actions: ScoreFunction,
    table: NodeTable,
    rows: Int[Array, "batch levels"],
    edge_actions: Int[Array, "batch levels"],
) -> Float[Array, "batch levels"]:
    """Returns the unexpanded edge that a descent would reach from each node in `rows`.

    `edge_actions` are the actions that lead into those nodes.
    """
    levels = lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    node = tree.unpack_node(tree.gather_rows(table, rows))
    best_actions = lax.argmax(tree.mask_illegal_actions(score_actions(node), node), 2, jnp.int32)
    frontier_columns = tree.FRONTIER * tree.count_actions(table) + best_actions
    frontiers = tree.gather_rows(table, rows, frontier_columns)
    # The stored frontier of an edge on the path is stale. A descent follows such edges down to the
    # first level whose best action leaves the path.
    stays_on_path = best_actions == _prepend_level(-1, edge_actions)
    exit_levels = lax.cummax(jnp.where(stays_on_path, 0, levels), axis=1)
    return tree.gather_rows(frontiers, lax.broadcasted_iota(jnp.int32, rows.shape, 0), exit_levels)


def back_up_paths_in_parallel(
    score_actions: ScoreFunction,
    table: NodeTable,
    ancestors: AncestorTable,
    leaves: tree.Row,
    first_row: Index,
) -> tuple[NodeTable, AncestorTable]:
    """Writes the new nodes `leaves` at `first_row`, and propagates their values to the roots."""
    (batch_size, column_count), action_count = leaves.shape, tree.count_actions(leaves)
    max_depth, stride = len(table) // batch_size - 1, ancestors.shape[-1]

    path = _get_leaf_paths(ancestors, leaves, first_row)
    fields = jnp.stack(path, axis=1)
    leaf_ancestors = jnp.stack([fields[..., :stride], fields[..., ::stride]], axis=1)
    ancestors = tree.write_rows(ancestors, leaf_ancestors, first_row)
    table = tree.write_rows(table, leaves, first_row)

    path = Path(*(field[:, : max_depth + 1] for field in path))
    rows, leaf_values = tree.decode_index(path.row), leaves[:, tree.VALUE, None]
    scalars = table.at[rows, -tree.SCALAR_COUNT :].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    # Index `i` of the arrays below is the edge from level `i + 1`, the parent, to level `i`.
    children, parents, child_rows = scalars[:, :-1], scalars[:, 1:], rows[:, :-1]
    actions, is_on_path = tree.decode_index(children[..., tree.ACTION]), child_rows >= batch_size
    parent_returns = (path.reward + path.discount * leaf_values)[:, 1:]
    parent_values = tree.compute_updated_value(parents, parent_returns)
    parent_counts = parents[..., tree.COUNT] + 1
    q = tree.compute_edge_return(children, _prepend_level(leaf_values, parent_values))
    target_rows = jnp.where(is_on_path, rows[:, 1:], len(table))

    def write_to_parents(table: NodeTable, *updates: tuple[Array | int, Array]) -> NodeTable:
        columns = jnp.stack([jnp.full_like(actions, column) for column, _ in updates])
        return table.at[target_rows[None], columns].set(
            jnp.stack([values for _, values in updates]),
            mode="drop",
            unique_indices=True,
            wrap_negative_indices=False,
        )

    table = write_to_parents(
        table,
        (tree.VISITS * action_count + actions, _prepend_level(1.0, parent_counts)),
        (tree.Q * action_count + actions, q),
        (column_count + tree.COUNT, parent_counts),
        (column_count + tree.VALUE, parent_values),
    )

    def find_frontiers(depth: int) -> Float[Array, "batch levels"]:
        frontiers = _find_frontiers(score_actions, table, child_rows[:, :depth], actions[:, :depth])
        return jnp.pad(frontiers, ((0, 0), (0, max_depth - depth)))

    if max_depth > SHALLOW_DEPTH and actions.size * action_count > MAX_UNCONDITIONAL_SCORES:
        frontiers = lax.cond(
            is_on_path[:, SHALLOW_DEPTH].any(),
            lambda: find_frontiers(max_depth),
            lambda: find_frontiers(SHALLOW_DEPTH),
        )
    else:
        frontiers = find_frontiers(max_depth)
    return write_to_parents(table, (tree.FRONTIER * action_count + actions, frontiers)), ancestors
