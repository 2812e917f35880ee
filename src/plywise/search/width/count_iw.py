"""Count-based Rollout IW, flat and as the upper level of a hierarchy (Junyent et al., 2021)."""

import math
from collections import Counter
from typing import Any, Unpack

from numpy.typing import NDArray

from plywise.core.options import validate_option
from plywise.search.width.base import ExpansionGenerator, WidthSearch, WidthSearchOptions
from plywise.search.width.nodes import Node, Reached
from plywise.search.width.novelty import (
    AtomIndexer,
    NoveltyTable,
    Width,
    to_feature_key,
    validate_features,
)
from plywise.search.width.rollout_iw import RolloutSearch

INVERSE_TEMPERATURE = 200
"""The logit of an open node is INVERSE_TEMPERATURE / (expansion count + 1)."""


class AbstractNode:
    """A node of count-based search: one state or, in `HierarchicalIW`, a lower-level subtree."""

    def __init__(self, root: Node, features: NDArray, parent: "AbstractNode | None"):
        self.root, self.parent, self.features, self.key = (
            root,
            parent,
            features,
            to_feature_key(features),
        )
        self.atoms: Any = None
        """Computed lazily."""
        self.depth: int = parent.depth + 1 if parent else 0
        self.rollouts: RolloutSearch | None = None


class CountIW(WidthSearch):
    """Runs rollouts from open states, preferring those whose features were expanded least often."""

    def _init_episode(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._abstract_nodes: dict[Node, AbstractNode] = {}
        """Keyed by their root nodes, in creation order."""
        self._add_abstract_node(self.root, None)

    def get_expansion_counts(self) -> dict[bytes, int]:
        return self._counts

    def _add_abstract_node(self, root: Node, parent: AbstractNode | None) -> None:
        self._abstract_nodes[root] = AbstractNode(root, root.successor.features, parent)

    def _register_child(self, child: Node) -> None:
        if not child.is_done:
            self._add_abstract_node(child, self._abstract_nodes[child.parent])  # type: ignore[index]

    def _generate_successor(self, abstract_node: AbstractNode) -> ExpansionGenerator:
        """Expands `abstract_node`, and returns the new node, or None if it is exhausted."""
        node = abstract_node.root
        untried_actions = [action for action in node.legal_actions if action not in node.children]
        return (yield node, self.random.choice(untried_actions)) if untried_actions else None

    def _get_abstract_indexer(self) -> AtomIndexer:
        return self.atom_indexer

    def _reindex_atoms(self) -> None:
        super()._reindex_atoms()
        for abstract_node in self._abstract_nodes.values():
            abstract_node.atoms = None
            if abstract_node.rollouts:
                abstract_node.rollouts.clear_table()

    def reset_for_root(self) -> None:
        root = self.root
        retained_nodes = (
            node for node in self._abstract_nodes.values() if node.root is root or node.root.parent
        )
        self._abstract_nodes = {
            abstract_node.root: abstract_node for abstract_node in retained_nodes
        }
        self._table = NoveltyTable(self._get_abstract_indexer())
        self._shallowest_nodes: dict[bytes, AbstractNode] = {}
        """The shallowest node, open or closed, for each feature vector."""
        self._open_nodes: dict[bytes, AbstractNode] = {}
        self._children: dict[AbstractNode | None, list[AbstractNode]] = {}
        for abstract_node in self._abstract_nodes.values():
            if abstract_node.root is root:
                abstract_node.parent = None
            if (
                not abstract_node.parent
                or self._shallowest_nodes.get(abstract_node.parent.key) is abstract_node.parent
            ):
                self._open_node_if_novel(abstract_node)

    def _open_node_if_novel(self, abstract_node: AbstractNode) -> bool:
        """Opens `abstract_node` if it is novel, and returns whether it is.

        A deeper node with the same features is evicted, together with its descendants.
        """
        previous_node = self._shallowest_nodes.get(abstract_node.key)
        if previous_node and previous_node.depth <= abstract_node.depth:
            return False
        if abstract_node.atoms is None:
            abstract_node.atoms = self._get_abstract_indexer()(abstract_node.features)
        if not self._table.insert_atoms(abstract_node.atoms, abstract_node.depth):
            return False
        evicted_nodes = [previous_node] if previous_node else []
        for evicted_node in evicted_nodes:
            evicted_nodes += self._children.pop(evicted_node, [])
            if self._shallowest_nodes.get(evicted_node.key) is evicted_node:
                del self._shallowest_nodes[evicted_node.key]
                self._open_nodes.pop(evicted_node.key, None)
        self._children.setdefault(abstract_node.parent, []).append(abstract_node)
        self._shallowest_nodes[abstract_node.key] = self._open_nodes[abstract_node.key] = (
            abstract_node
        )
        return True

    def _sample_open_node(self) -> AbstractNode:
        logits = [INVERSE_TEMPERATURE / (self._counts[key] + 1) for key in self._open_nodes]
        max_logit = max(logits)
        weights = [math.exp(logit - max_logit) for logit in logits]
        return self.random.choices(list(self._open_nodes.values()), weights)[0]

    def generate_expansions(self) -> ExpansionGenerator:
        while self._open_nodes:
            abstract_node = self._sample_open_node()
            if not self._table.is_still_novel(abstract_node.atoms, abstract_node.depth):
                del self._open_nodes[abstract_node.key]
                continue
            while True:
                child = yield from self._generate_successor(abstract_node)
                # Counted afterwards, so that an expansion interrupted by the budget is not counted.
                self._counts[abstract_node.key] += 1
                if child is None:
                    del self._open_nodes[abstract_node.key]
                if (
                    child is None
                    or child.is_done
                    or not self._open_node_if_novel(abstract_node := self._abstract_nodes[child])
                ):
                    break


class HierarchicalIW(CountIW):
    """Runs `CountIW` over `abstract_features`, and Rollout IW within each abstract state."""

    def __init__(
        self, actions: int, *, abstract_width: Width = "full", **options: Unpack[WidthSearchOptions]
    ):
        """`abstract_width` applies to the upper level, and the option `width` to the lower."""
        super().__init__(actions, **options)
        self.abstract_width = validate_option("abstract_width", abstract_width, Width, low=1)

    def _validate_successor(self, successor: Reached) -> Reached:
        feature_count = len(self._root.successor.abstract_features) if self._root else None
        abstract_features = validate_features(
            successor.abstract_features, feature_count, "abstract_features"
        )
        return super()._validate_successor(successor._replace(abstract_features=abstract_features))

    def _init_episode(self) -> None:
        self._abstract_indexer = AtomIndexer(
            self.abstract_width, len(self.root.successor.abstract_features)
        )
        super()._init_episode()

    def _reindex_atoms(self) -> None:
        super()._reindex_atoms()
        self._abstract_indexer = AtomIndexer(
            self.abstract_width, len(self.root.successor.abstract_features)
        )

    def _get_abstract_indexer(self) -> AtomIndexer:
        return self._abstract_indexer

    def _add_abstract_node(self, root: Node, parent: AbstractNode | None) -> None:
        abstract_node = AbstractNode(root, root.successor.abstract_features, parent)
        abstract_node.rollouts = RolloutSearch(
            self, root, lambda node: node not in self._abstract_nodes
        )
        self._abstract_nodes[root] = abstract_node

    def _find_abstract_node(self, node: Node) -> AbstractNode:
        while node not in self._abstract_nodes:
            node = node.parent  # type: ignore[assignment]
        return self._abstract_nodes[node]

    def _register_child(self, child: Node) -> None:
        assert child.parent
        parent_features, child_features = (
            node.successor.abstract_features.tolist() for node in (child.parent, child)
        )
        if parent_features != child_features and not child.is_done:
            self._add_abstract_node(child, self._find_abstract_node(child.parent))

    def _generate_successor(self, abstract_node: AbstractNode) -> ExpansionGenerator:
        assert abstract_node.rollouts
        return abstract_node.rollouts.run_rollouts_until_exit()

    def reset_for_root(self) -> None:
        root = self.root
        if root not in self._abstract_nodes:
            # The action stayed within the first abstract node, whose root moves to the new root.
            first_node = self._abstract_nodes.pop(next(iter(self._abstract_nodes)))
            assert first_node.rollouts
            first_node.root = first_node.rollouts.root = root
            self._abstract_nodes = {root: first_node} | self._abstract_nodes
        rollouts = self._abstract_nodes[root].rollouts
        assert rollouts
        rollouts.reset_labels(enter_kept=True)
        super().reset_for_root()
