"""Records the tree of a search by observing the calls of its step function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.agent_protocols import RawTreeTrace
from plywise.search.tree import compute_prior
from plywise.search.types import Found, Root, Step, StepFunction


def trace_search(
    search: Callable[[Root, StepFunction], Found],
    root: Root,
    step: StepFunction,
    get_action: Callable[[PyTree, Array], Array],
    simulations: int,
) -> tuple[Found, RawTreeTrace]:
    """Returns `search(root, step)` for a batch of 1, and its tree.

    Each of the `simulations` expands one node, so the calls of `step` determine the tree.
    `get_action(state, branch)` returns the action that `branch` represents in `state`.
    """
    branches = jnp.arange(root.logits.shape[1])[:, None]
    root_actions = jax.vmap(lambda branch: get_action(root.state, branch)[0])(branches)
    node_count = jax.new_ref(jnp.int32(0))
    edges = jax.new_ref(jnp.zeros((simulations + 1, 3), jnp.int32))
    actions = jax.new_ref(jnp.zeros((simulations + 1, *root_actions.shape[1:]), root_actions.dtype))

    def record_step(indexed_state: tuple[PyTree, Array], branch: Array, key: PRNGKeyArray) -> Step:
        state, parent = indexed_state
        result = step(state, branch, key)
        node_count[...] = node_index = node_count[...] + 1
        edges[node_index] = jnp.concatenate([parent, branch, result.discount == 0])
        actions[node_index] = get_action(state, branch)[0]
        return result._replace(state=(result.state, node_index[None]))

    output = search(root._replace(state=(root.state, jnp.zeros(1, jnp.int32))), record_step)
    root_statistics = compute_prior(root), output.visits, output.action_values, output.action
    return output, RawTreeTrace(
        edges[...], actions[...], root_actions, *(x[0] for x in root_statistics)
    )
