"""The simulation loop of all tree searches, and the validation of its inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.search import tree
from plywise.search.native_call import call_native_function
from plywise.search.parallel_backup import AncestorTable, back_up_paths_in_parallel, init_ancestors
from plywise.search.sequential_backup import back_up_paths_sequentially
from plywise.search.tree import MAX_INDEX, Index, NodeStatistics, NodeTable, ScoreFunction, Scores
from plywise.search.types import Root, Step, StepFunction


class RootRule(NamedTuple):
    """A selection rule for the root that differs from that of the other nodes."""

    score_actions: Callable[[NodeStatistics, Index, PyTree], Scores]
    """Receives the roots, the simulation index and `inputs`, and must close over no arrays."""
    inputs: PyTree


class Edges(NamedTuple):
    """The edge that each tree expands next."""

    parent_row: Int[Array, " batch"]
    action: Int[Array, " batch"]


class Trees(NamedTuple):
    table: NodeTable
    ancestors: AncestorTable
    """Unused on a CPU, where the compiler removes it."""
    next_edges: Edges
    states: PyTree


def _select_edges(root_rule: RootRule, root_rows: tree.Row, simulation_index: Index) -> Edges:
    """Returns the frontier edge below each root's best action."""
    batch_size, action_count = len(root_rows), jnp.int32(tree.count_actions(root_rows))
    node = tree.unpack_node(root_rows)
    scores = root_rule.score_actions(node, simulation_index, root_rule.inputs)
    column = tree.FRONTIER * action_count + tree.select_best_action(scores, node)
    tree_indices = jnp.arange(batch_size, dtype=jnp.int32)
    edge = tree.decode_index(tree.gather_rows(root_rows, tree_indices, column))
    parent_row = lax.div(edge, action_count) * batch_size + tree_indices
    return Edges(parent_row, lax.rem(edge, action_count))


def _make_leaf_rows(node_index: Index, edges: Edges, result: Step) -> tree.Row:
    parent_edge = result.reward, result.discount, *edges
    return tree.make_node_rows(node_index, tree.compute_prior(result), result.value, *parent_edge)


def _expand_trees_on_cpu(
    score_actions: ScoreFunction, root_rule: RootRule, trees: Trees, node_index: Index, result: Step
) -> Trees:
    """Adds `result` to `trees` as node `node_index`, backs it up, and selects the next edges."""
    batch_size = len(result.value)

    def expand_trees(
        table: NodeTable, edges: Edges, node_index: Index, result: Step, root_inputs: PyTree
    ) -> tuple[NodeTable, Edges]:
        leaves = _make_leaf_rows(node_index, edges, result)
        table = back_up_paths_sequentially(score_actions, table, leaves, node_index * batch_size)
        rule = root_rule._replace(inputs=root_inputs)
        return table, _select_edges(rule, table[:batch_size], node_index)

    arguments = trees.table, trees.next_edges, node_index, result, root_rule.inputs
    table, edges = call_native_function(expand_trees, *arguments, reduction_size=result.logits.size)
    return trees._replace(table=table, next_edges=edges)


def _expand_trees_on_accelerator(
    score_actions: ScoreFunction, root_rule: RootRule, trees: Trees, node_index: Index, result: Step
) -> Trees:
    """Computes the result of `_expand_trees_on_cpu` without a data-dependent loop."""
    batch_size, leaves = len(result.value), _make_leaf_rows(node_index, trees.next_edges, result)
    table, ancestors = back_up_paths_in_parallel(
        score_actions, trees.table, trees.ancestors, leaves, node_index * batch_size
    )
    edges = _select_edges(root_rule, table[:batch_size], node_index)
    return trees._replace(table=table, ancestors=ancestors, next_edges=edges)


def _init_trees(root: Root, prior: Scores, simulations: int, root_rule: RootRule) -> Trees:
    """Returns trees that contain only `root`, with capacity for `simulations` more nodes each."""
    batch_size = len(prior)
    zeros = jnp.zeros(batch_size)
    rows = tree.make_node_rows(0, prior, root.value, zeros, zeros, jnp.arange(batch_size), zeros)
    rows = lax.stop_gradient(rows)
    return Trees(
        tree.allocate_nodes(rows, simulations),
        init_ancestors(batch_size, simulations),
        _select_edges(root_rule, rows, jnp.int32(0)),
        jax.tree.map(partial(tree.allocate_nodes, simulations=simulations), root.state),
    )


def run_simulations(
    root: Root,
    prior: Scores,
    step: StepFunction,
    key: PRNGKeyArray,
    simulations: int,
    score_actions: ScoreFunction,
    root_rule: RootRule | None = None,
) -> NodeStatistics:
    """Runs `simulations` simulations from `root`, and returns the statistics of the roots.

    `score_actions` scores the actions of every node, or with `root_rule`, of all but the root.
    """
    batch_size, action_count = prior.shape
    keys = jax.random.split(key, simulations)
    rule = root_rule or RootRule(lambda node, *_: score_actions(node), ())
    rule = rule._replace(inputs=lax.stop_gradient(rule.inputs))

    def run_simulation(simulation_index: Index, trees: Trees) -> Trees:
        parent_row, action = trees.next_edges
        state = jax.tree.map(lambda leaf: tree.gather_rows(leaf, parent_row), trees.states)
        result = step(state, action, keys[simulation_index])
        _check_shapes(result, batch_size, action_count)
        _check_state_types(state, result.state)
        node_index = jnp.asarray(simulation_index + 1, jnp.int32)
        write_states = partial(tree.write_rows, first_row=node_index * batch_size)
        states = jax.tree.map(write_states, trees.states, result.state)
        trees = lax.platform_dependent(
            trees._replace(states=None),
            node_index,
            lax.stop_gradient(result._replace(state=None)),
            cpu=partial(_expand_trees_on_cpu, score_actions, rule),
            default=partial(_expand_trees_on_accelerator, score_actions, rule),
        )
        return trees._replace(states=states)

    trees = lax.fori_loop(
        0, simulations, run_simulation, _init_trees(root, prior, simulations, rule)
    )
    return tree.unpack_node(trees.table[:batch_size])


def _check_state_types(state: PyTree, next_state: PyTree) -> None:
    expected_types, actual_types = (
        jax.tree.map(_format_array_type, x) for x in (state, next_state)
    )
    if expected_types != actual_types:
        raise UsageError(
            "Step.state must have the structure, dtypes and shapes of Root.state, "
            f"{expected_types}; got {actual_types}"
        )


def _format_array_type(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def check_search_inputs(root: Root, simulations: int) -> None:
    if jnp.ndim(root.logits) != 2:
        raise UsageError(f"Root.logits must be [batch, actions], got {jnp.shape(root.logits)}")
    _check_shapes(root, *root.logits.shape)
    max_simulations = MAX_INDEX // max(root.logits.shape) - 1
    if not 1 <= simulations <= max_simulations:
        raise UsageError(
            f"simulations must lie in [1, {max_simulations}] for this batch size and action "
            f"count, got {simulations}"
        )


def _check_shapes(output: Root | Step, batch_size: int, action_count: int) -> None:
    for field, value in output._asdict().items():
        name = f"{type(output).__name__}.{field}"
        if field == "state":
            for leaf in jax.tree.leaves(value):
                if jnp.shape(leaf)[:1] != (batch_size,):
                    raise UsageError(
                        f"every array in {name} must have a leading batch axis of "
                        f"size {batch_size}, got {jnp.shape(leaf)}"
                    )
        elif value is not None:
            expected = (
                (batch_size, action_count) if field in ("logits", "action_mask") else (batch_size,)
            )
            if jnp.shape(value) != expected:
                raise UsageError(f"{name} must have shape {expected}, got {jnp.shape(value)}")
