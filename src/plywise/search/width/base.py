"""The base of the width-based searches: a tree that is grown, backed up and reused across steps."""

import math
import random
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.search.width.nodes import Node, Reached, list_subtree, sort_nodes_by_creation
from plywise.search.width.novelty import AtomIndexer, Width, validate_features

ExpansionGenerator = Generator[tuple[Node, int], Node, Any]
"""Yields (node, action) and receives the child node. It may be abandoned at any yield."""

MAX_CACHED_ATOMS = 1024
"""A node with more atoms recomputes them on each visit, as they would dominate memory use."""
REINDEX_MARGIN = 2**17
"""The number of excess atom indices that triggers `_reindex_atoms`."""


class WidthSearchOptions(TypedDict, total=False):
    """The keyword arguments that a subclass forwards to `WidthSearch`."""

    width: Width
    discount: float
    node_cap: int | None
    optimistic: bool
    seed: int


class WidthSearch:
    def __init__(
        self,
        actions: int,
        *,
        width: Width = 1,
        discount: float = 0.99,
        node_cap: int | None = None,
        optimistic: bool = False,
        seed: int = 0,
    ):
        """`actions` is the action count. If `optimistic`, no return is below a node's `value`."""
        self.actions = validate_option("actions", actions, int, low=1)
        self.width = validate_option("width", width, Width, low=1)
        self.discount = validate_option("discount", discount, float, low=0, high=1)
        self.node_cap = validate_option("node_cap", node_cap, int | None, low=2)
        self.optimistic, self.random = optimistic, random.Random(seed)
        self._root: Node | None = None

    @property
    def root(self) -> Node:
        if self._root is None:
            raise UsageError("the search has no root; call start first")
        return self._root

    def start(self, root: Reached) -> None:
        """Starts an episode with a new tree that contains only `root`."""
        if self._root:
            _discard_subtree(self._root)
        self._stale_nodes: list[Node] = []
        self._last_creation_index, self.node_count = 0, 1
        """`node_count` is the number of nodes in the current tree."""
        self._root = None
        self._root = Node(
            self._validate_successor(_require_successor_type(root)), None, -1, 0, self.actions
        )
        self.atom_indexer = AtomIndexer(self.width, len(self._root.successor.features))
        self._init_episode()
        self.reset_for_root()

    def _validate_successor(self, successor: Reached) -> Reached:
        if not math.isfinite(successor.reward + successor.value):
            raise UsageError(
                f"reward and value must be finite, got {successor.reward} and {successor.value}"
            )
        feature_count = len(self._root.successor.features) if self._root else None
        mask, logits = successor.action_mask, successor.logits
        for name, values in (("action_mask", mask), ("logits", logits)):
            if values is not None and len(values) != self.actions:
                raise UsageError(f"{name} must have {self.actions} entries, got {values!r:.200}")
        if logits is not None and not sum(logits) < math.inf:
            raise UsageError(f"logits must be finite or -inf, got {logits!r:.200}")
        return successor._replace(
            features=validate_features(successor.features, feature_count, "features")
        )

    def _init_episode(self) -> None:
        """Initialises a subclass's per-episode state."""

    def reset_for_root(self) -> None:
        """Resets a subclass's search state after the root has changed."""

    def _reindex_atoms(self) -> None:
        """Frees the atom indices of discarded nodes. Search results are unaffected."""
        self.atom_indexer = AtomIndexer(self.width, len(self.root.successor.features))
        for node in list_subtree(self.root):
            node.atoms = None

    def _register_child(self, child: Node) -> None:
        """Notifies a subclass of the new node `child`."""

    def generate_expansions(self) -> ExpansionGenerator:
        """Yields the (node, action) pairs to expand, until no novel node remains."""
        raise NotImplementedError

    def get_atoms(self, node: Node) -> NDArray:
        if node.atoms is not None:
            return node.atoms
        atoms = self.atom_indexer(node.successor.features)
        if len(atoms) <= MAX_CACHED_ATOMS:
            node.atoms = atoms
        return atoms

    def add_child(self, parent: Node, action: int, successor: Reached) -> Node:
        """Adds and returns a child of `parent`, and marks its ancestors for backup."""
        child = Node(
            self._validate_successor(_require_successor_type(successor)),
            parent,
            action,
            self._last_creation_index + 1,
            self.actions,
        )
        self._last_creation_index, self.node_count = child.creation_index, self.node_count + 1
        parent.children[action] = child
        ancestor: Node | None = parent
        while ancestor and not ancestor.is_stale:
            self._stale_nodes.append(ancestor)
            ancestor.is_stale, ancestor = True, ancestor.parent
        self._register_child(child)
        return child

    def _back_up_returns(self) -> None:
        """Recomputes `best_return` and `subtree_size` of the stale nodes, children first."""
        for node in reversed(sort_nodes_by_creation(self._stale_nodes)):
            best_return, subtree_size = node.successor.value if self.optimistic else -np.inf, 1
            for child in node.children.values():
                best_return, subtree_size = (
                    max(best_return, child.get_action_value(self.discount)),
                    subtree_size + child.subtree_size,
                )
            node.best_return, node.subtree_size, node.is_stale = best_return, subtree_size, False
        self._stale_nodes.clear()

    def plan[State](self, step: Callable[[State, int], Reached], budget: int | None = None) -> int:
        """Expands the tree with at most `budget` calls of `step`, and returns the call count."""
        return plan_together([self], lambda *pairs: list(map(step, *pairs, strict=True)), budget)

    def action_values(self) -> NDArray[np.float64]:
        """Returns the best return found for each root action, or -inf if it is unexpanded."""
        self._back_up_returns()
        values = np.full(self.actions, -np.inf)
        for action, child in self.root.children.items():
            values[action] = child.get_action_value(self.discount)
        return values

    def subtree_sizes(self) -> NDArray[np.int64]:
        """Returns the number of nodes below each root action."""
        self._back_up_returns()
        children = self.root.children
        return np.array(
            [
                children[action].subtree_size if action in children else 0
                for action in range(self.actions)
            ]
        )

    def best_actions(self) -> list[int]:
        """Returns the actions on the path of highest return from the root to a leaf."""
        self._back_up_returns()
        node, actions = self.root, []
        while node.children:
            node = max(
                node.children.values(), key=lambda child: child.get_action_value(self.discount)
            )
            actions.append(node.action)
        return actions

    def advance(self, action: int) -> Reached:
        """Makes the child for `action` the root, keeps its subtree, and returns its `Reached`."""
        if action not in self.root.children:
            raise UsageError(f"the search has not expanded action {action!r} at its root")
        self._back_up_returns()
        old_root, self._root = self.root, self.root.children.pop(action)
        self._root.parent, self.node_count = None, self._root.subtree_size
        _discard_subtree(old_root)
        if (
            len(self.atom_indexer)
            > REINDEX_MARGIN + 2 * self.node_count * self.atom_indexer.atoms_per_state
        ):
            self._reindex_atoms()
        self.reset_for_root()
        return self._root.successor

    def list_nodes(self) -> list[Node]:
        """Returns all nodes of the tree in creation order."""
        return sort_nodes_by_creation(list_subtree(self.root))

    def get_expansion_counts(self) -> dict[bytes, int]:
        """Returns this episode's expansion counts by feature key, if the search keeps any."""
        return {}


def _require_successor_type(value: object) -> Reached:
    if not isinstance(value, Reached):
        raise UsageError(f"the root and each step's result must be a Reached, got {value!r:.200}")
    return value


def _discard_subtree(root: Node) -> None:
    # Breaking the reference cycles frees the states now, not at the next garbage collection.
    for node in list_subtree(root):
        node.parent = None


def plan_together[State](
    searches: Sequence[WidthSearch],
    step: Callable[[list[State], list[int]], Sequence[Reached]],
    budget: int | None = None,
) -> int:
    """Expands each tree with at most `budget` calls of the simulator. Returns the total count.

    `step(states, actions)` receives one state and one action from each search that is still active.
    """
    budget = validate_option("budget", budget, int | None, low=0)
    active_searches: list[tuple[WidthSearch, ExpansionGenerator, Any]] = [
        (search, search.generate_expansions(), None) for search in searches
    ]
    call_count = iteration = 0
    while True:
        requests = []
        for search, generator, child in active_searches:
            # Resumed even after the last call, so that the last child gets its solved label.
            try:
                node, action = generator.send(child)
            except StopIteration:
                continue
            if iteration != budget and search.node_count < (search.node_cap or np.inf):
                requests.append((search, generator, node, action))
        if not requests:
            return call_count
        results = step(
            [request[2].successor.state for request in requests],
            [request[3] for request in requests],
        )
        active_searches = [
            (search, generator, search.add_child(node, action, successor))
            for (search, generator, node, action), successor in zip(requests, results, strict=True)
        ]
        call_count, iteration = call_count + len(requests), iteration + 1
