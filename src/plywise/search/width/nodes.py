"""The nodes of a width-based search."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Reached(NamedTuple):
    """A successor state, with the results of the action that led to it."""

    state: Any
    """The search only stores this object and passes it to the step function."""
    features: Any
    """Integers or booleans. Their count must be the same in every state."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    """A truncated state is not expanded, but unlike a terminated one it keeps its `value`."""
    action_mask: Sequence[bool] | NDArray | None = None
    """True means legal."""
    logits: Sequence[float] | NDArray | None = None
    """The logits of the rollout policy. If None, the policy is uniform."""
    value: float = 0.0
    abstract_features: Any = None
    """The features for the upper level of a hierarchical search."""


class Node:
    __slots__ = (
        "action",
        "atoms",
        "best_return",
        "children",
        "creation_index",
        "depth",
        "is_done",
        "is_solved",
        "is_stale",
        "legal_actions",
        "parent",
        "subtree_size",
        "successor",
        "weights",
    )

    def __init__(
        self,
        successor: Reached,
        parent: "Node | None",
        action: int,
        creation_index: int,
        action_count: int,
    ):
        self.successor, self.parent, self.action = successor, parent, action
        self.creation_index = creation_index
        self.depth: int = parent.depth + 1 if parent else 0
        """Measured from the episode's first root, so that `advance` changes no depth."""
        self.is_done = self.is_solved = successor.terminated or successor.truncated
        self.children: dict[int, Node] = {}
        self.legal_actions: Sequence[int] = () if self.is_done else range(action_count)
        if successor.action_mask is not None and not self.is_done:
            self.legal_actions = np.flatnonzero(successor.action_mask).tolist()
        self.atoms: NDArray | None = None
        self.weights: list[float] | None = None
        self.best_return = 0.0 if successor.terminated else successor.value
        """The maximum return that has been backed up to this node."""
        self.subtree_size, self.is_stale = 1, False

    def get_action_value(self, discount: float) -> float:
        """Returns the Q-value of the action that leads to this node."""
        return self.successor.reward + discount * self.best_return


def sort_nodes_by_creation(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("creation_index"))


def list_subtree(root: Node, is_in_subtree: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Returns the nodes under `root`, breadth first, pruning where `is_in_subtree` is false."""
    nodes = [root]
    for node in nodes:
        nodes += filter(is_in_subtree, node.children.values())
    return nodes
