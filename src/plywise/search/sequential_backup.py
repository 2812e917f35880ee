"""The backup for CPUs, which follows one path at a time from its leaf to its root.

The edges of all paths form one sequence, which is processed in chunks of three passes: a scalar
loop updates the statistics, SIMD code selects the best action of all the chunk's nodes at once, and
a scalar loop propagates the frontiers. Scoring one node at a time would leave most SIMD lanes idle.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from plywise.search import tree
from plywise.search.native_call import MAX_NATIVE_SIZE, call_native_function
from plywise.search.tree import Index, NodeTable, ScoreFunction

MAX_CHUNK_SIZE, EDGES_PER_TREE = 16, 8
"""A chunk has no more than `EDGES_PER_TREE` edges per tree, since unused lanes are scored too."""
MAX_TRANSPOSED_ACTIONS = 32
"""Up to this action count, the SIMD lanes hold different nodes; above it, different actions."""

# Indices are unsigned, which halves the cost of the clamping that XLA adds to every access.
ZERO = np.uint32(0)


class Cursor(NamedTuple):
    """The position of the backup in the sequence of edges."""

    leaf_row: Index
    """The start of the current path."""
    row: Index
    """The node whose parent is updated next."""
    leaf_return: Float[Array, ""]
    """The leaf's return at `row`. It is undefined at the leaf itself."""


class Chunk(NamedTuple):
    """The child nodes of consecutive edges. Entries beyond `edge_count` are unused."""

    edge_count: Index
    rows: Int[Array, " chunk"]
    nodes: Float[Array, "columns chunk"] | Float[Array, "chunk columns"]
    """A copy of the rows' statistics."""


def _get_action_axis(table: NodeTable) -> int:
    """Returns the axis of `Chunk.nodes` along which the columns of `table` lie."""
    return int(tree.count_actions(table) > MAX_TRANSPOSED_ACTIONS)


def _read_columns(table: NodeTable, row: Index, column: Index | int, count: int) -> Array:
    values = lax.dynamic_slice(table, (row, ZERO + column), (1, count))
    # Without the barrier, XLA repeats the read after a write, and so has to copy the whole table.
    return lax.optimization_barrier(lax.squeeze(values, (0,)))


def _read_scalars(table: NodeTable, row: Index) -> Float[Array, " scalars"]:
    return _read_columns(table, row, table.shape[1] - tree.SCALAR_COUNT, tree.SCALAR_COUNT)


def _get_parent_edge(row: tree.Row) -> tuple[Index, Index]:
    """Returns the row of a node's parent, and the action that leads from there to the node."""
    parent_row, action = row[tree.PARENT], row[tree.ACTION]
    return tree.decode_index(parent_row, jnp.uint32), tree.decode_index(action, jnp.uint32)


def _write_entry(table: NodeTable, row: Index, column: Index | int, value: Array) -> NodeTable:
    return lax.dynamic_update_slice(table, lax.reshape(value, (1, 1)), (row, ZERO + column))


def _update_statistics(
    batch_size: int, chunk_size: int, end_row: Index, table: NodeTable, cursor: Cursor
) -> tuple[NodeTable, Cursor, Chunk]:
    """Backs up the next `chunk_size` edges, or all that remain."""
    action_count, column_count = tree.count_actions(table), table.shape[1]
    edge_axis = 1 - _get_action_axis(table)

    def update_parent(carry: tuple[NodeTable, Cursor, Chunk]) -> tuple[NodeTable, Cursor, Chunk]:
        table, (leaf_row, row, leaf_return), (edge_count, rows, nodes) = carry
        child = _read_columns(table, row, 0, column_count)
        parent_row, action = _get_parent_edge(child)
        parent = _read_scalars(table, parent_row)
        leaf_return = lax.select(row == leaf_row, child[tree.VALUE], leaf_return)
        leaf_return = tree.compute_edge_return(child, leaf_return)
        # The first write depends on both reads, which orders them before all writes.
        for column, value in (
            (column_count + tree.VALUE, tree.compute_updated_value(parent, leaf_return)),
            (column_count + tree.COUNT, parent[tree.COUNT] + 1),
            (tree.VISITS * action_count + action, child[tree.COUNT]),
            (tree.Q * action_count + action, tree.compute_edge_return(child, child[tree.VALUE])),
        ):
            table = _write_entry(table, parent_row, column, value)
        chunk = Chunk(
            edge_count + 1,
            lax.dynamic_update_index_in_dim(rows, row, edge_count, 0),
            lax.dynamic_update_index_in_dim(nodes, child, edge_count, edge_axis),
        )
        is_root = parent_row < batch_size
        leaf_row += is_root.astype(jnp.uint32)
        cursor = Cursor(leaf_row, lax.select(is_root, leaf_row, parent_row), leaf_return)
        return table, cursor, chunk

    # Entries of 1 give the unused lanes finite scores.
    shape = (column_count, chunk_size) if edge_axis else (chunk_size, column_count)
    chunk = Chunk(jnp.uint32(0), jnp.zeros(chunk_size, jnp.uint32), jnp.ones(shape, jnp.float32))
    return lax.while_loop(
        lambda carry: (carry[2].edge_count < chunk_size) & (carry[1].leaf_row < end_row),
        update_parent,
        (table, cursor, chunk),
    )


def _update_frontiers(table: NodeTable, chunk: Chunk, best_actions: Index) -> NodeTable:
    first_column = tree.FRONTIER * tree.count_actions(table)

    def update_parent(index: Index, table: NodeTable) -> NodeTable:
        row = chunk.rows[index]
        parent_row, action = _get_parent_edge(_read_scalars(table, row))
        frontier = _read_columns(table, row, first_column + best_actions[index], 1)
        return _write_entry(table, parent_row, first_column + action, frontier)

    return lax.fori_loop(ZERO, chunk.edge_count, update_parent, table)


def _back_up_chunks(
    score_actions: ScoreFunction,
    batch_size: int,
    chunk_size: int,
    table: NodeTable,
    first_row: Index,
) -> NodeTable:
    end_row = first_row + batch_size

    def back_up_chunk(carry: tuple[NodeTable, Cursor]) -> tuple[NodeTable, Cursor]:
        table, cursor, chunk = _update_statistics(batch_size, chunk_size, end_row, *carry)
        node = tree.unpack_node(chunk.nodes, _get_action_axis(table))
        best_actions = tree.select_best_action(score_actions(node), node)
        return _update_frontiers(table, chunk, best_actions.astype(jnp.uint32)), cursor

    initial_carry = table, Cursor(first_row, first_row, jnp.float32(0))
    return lax.while_loop(lambda x: x[1].leaf_row < end_row, back_up_chunk, initial_carry)[0]


def back_up_paths_sequentially(
    score_actions: ScoreFunction, table: NodeTable, leaves: tree.Row, first_row: Index
) -> NodeTable:
    """Writes the new nodes `leaves` at `first_row`, and propagates their values to the roots."""
    batch_size, action_count = len(leaves), tree.count_actions(table)
    chunk_size = max(
        1, min(MAX_CHUNK_SIZE, EDGES_PER_TREE * batch_size, MAX_NATIVE_SIZE // action_count)
    )
    return call_native_function(
        partial(_back_up_chunks, score_actions, batch_size, chunk_size),
        tree.write_rows(table, leaves, first_row),
        first_row.astype(jnp.uint32),
        reduction_size=chunk_size * action_count,
    )
