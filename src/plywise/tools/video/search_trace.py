"""Obtains the tree or plan of the same search that selects the agent's action, for display."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.agent import AgentWrapper, Decision, unwrap_agent
from plywise.core.agent_protocols import PlanTrace, RawTreeTrace, SupportsTrace
from plywise.core.types import NumpyOrJaxArray
from plywise.inference.policy import Policy
from plywise.search import WidthSearch
from plywise.search.width.nodes import Node
from plywise.tools.interactive.notation import EncodedAction


class RootAction(NamedTuple):
    action: EncodedAction
    prior: float
    visits: int
    value: float | None
    """The current player's action value in environment reward units, or None if unvisited."""


class TreeTrace(NamedTuple):
    root_actions: list[RootAction]
    """The legal root actions: the selected one, then the others by descending visit count."""
    parents: list[int]
    """The parent index of each node. The root is node 0, and parents precede their children."""
    principal_nodes: list[int]
    """The principal variation, starting at the child of the selected action."""
    principal_actions: list[EncodedAction]
    """The action that leads to each of `principal_nodes`."""
    rewards: list[float] | None = None
    """The reward on the edge into each node. Only width-based search provides it."""


def _make_tree_trace(trace: RawTreeTrace) -> TreeTrace:
    """Converts `trace` to a tree, renumbered breadth-first."""
    parents, branches, has_zero_discount = trace.edges.T.tolist()
    selected_index, subtree_sizes = int(trace.selected_index), [1] * len(parents)
    children: list[list[int]] = [[] for _ in parents]
    for node in range(len(parents) - 1, 0, -1):
        subtree_sizes[parents[node]] += subtree_sizes[node]
        # Visits to a terminal state also add nodes, which correspond to no action.
        if not (has_zero_discount[node] and parents[node]):
            children[parents[node]].insert(0, node)
    principal_nodes = [node for node in children[0] if branches[node] == selected_index]
    while children[principal_nodes[-1]]:
        principal_nodes.append(max(children[principal_nodes[-1]], key=subtree_sizes.__getitem__))
    reachable_nodes = [0]
    for node in reachable_nodes:
        reachable_nodes += children[node]
    node_indices = {node: node_index for node_index, node in enumerate(reachable_nodes)}
    return TreeTrace(
        _rank_root_actions(
            trace.root_actions, trace.prior, trace.visits, trace.values, selected_index
        ),
        [node_indices[parents[node]] for node in reachable_nodes],
        [node_indices[node] for node in principal_nodes],
        [trace.actions[node] for node in principal_nodes],
    )


def _rank_root_actions(
    actions: range | NumpyOrJaxArray,
    prior: NumpyOrJaxArray,
    visits: NumpyOrJaxArray,
    values: NumpyOrJaxArray,
    selected_index: int,
) -> list[RootAction]:
    """Returns the legal actions in `TreeTrace` order. A negative `prior` marks an illegal one."""
    legal_indices = np.flatnonzero(prior >= 0).tolist()
    return [
        RootAction(
            actions[index],
            float(prior[index]),
            int(visits[index]),
            float(values[index]) if visits[index] else None,
        )
        for index in sorted(
            legal_indices,
            key=lambda index: (index != selected_index, -visits[index], -prior[index]),
        )
    ]


def make_width_trace(search: WidthSearch, selected_index: int) -> TreeTrace:
    """Returns the tree of a width-based `search`.

    A root action's visit count is its subtree size, and its value is the subtree's best return.
    """
    root, nodes = search.root, search.list_nodes()
    logits, prior = (
        np.array(root.successor.logits)[list(root.legal_actions)],
        np.full(search.actions, -1.0),
    )
    weights = np.exp(logits - logits.max())
    prior[list(root.legal_actions)] = weights / weights.sum()
    subtree_sizes, values = search.subtree_sizes(), search.action_values()
    principal_nodes = [root.children[selected_index]]
    while children := principal_nodes[-1].children.values():
        principal_nodes.append(
            max(children, key=lambda child: child.get_action_value(search.discount))
        )
    node_indices: dict[Node | None, int] = {
        node: node_index for node_index, node in enumerate(nodes)
    }
    return TreeTrace(
        _rank_root_actions(range(search.actions), prior, subtree_sizes, values, selected_index),
        [node_indices.get(node.parent, 0) for node in nodes],
        [node_indices[node] for node in principal_nodes],
        [node.action for node in principal_nodes],
        [0.0, *(node.successor.reward for node in nodes[1:])],
    )


class _TracingAgent(AgentWrapper):
    """Acts greedily, and returns the search trace with the carry. The batch size is 1."""

    def act(self, *args: PyTree, **kwargs: PyTree) -> Decision:
        explore = kwargs.pop("explore")
        assert isinstance(self.inner, SupportsTrace) and not explore
        decision, trace = self.inner.act_with_trace(*args, **kwargs)
        return decision._replace(carry=(decision.carry, trace))


class TracingPolicy(Policy):
    """Acts identically to `policy`, and keeps the search trace of its last action."""

    def __init__(self, policy: Policy):
        agent = _TracingAgent(unwrap_agent(policy.agent))
        super().__init__(agent, policy.spec, policy.weights, policy.steps)

    @staticmethod
    def supports_policy(policy: Policy, *, plan: bool) -> bool:
        """Returns whether `policy` runs a traceable search, given the evaluation option `plan`."""
        uses_search = plan or policy.agent.options.requirements.simulator_access != "in_act"
        return uses_search and isinstance(unwrap_agent(policy.agent), SupportsTrace)

    @functools.wraps(Policy.act_on_batch)
    def act_on_batch(self, *arguments: Any) -> tuple[NDArray, PyTree]:
        action, (carry, self._raw_trace) = super().act_on_batch(*arguments)
        return action, carry

    def get_last_trace(self) -> TreeTrace | PlanTrace:
        """Returns the trace of the last action, with NumPy arrays."""
        trace = jax.device_get(self._raw_trace)
        return _make_tree_trace(trace) if isinstance(trace, RawTreeTrace) else trace
