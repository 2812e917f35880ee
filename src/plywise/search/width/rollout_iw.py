"""Rollout IW (Bandres et al., 2018), guided by a policy as in pi-IW (Junyent et al., 2019)."""

import math
from collections.abc import Callable
from typing import Unpack

from plywise.search.width.base import ExpansionGenerator, WidthSearch, WidthSearchOptions
from plywise.search.width.nodes import Node, list_subtree, sort_nodes_by_creation
from plywise.search.width.novelty import NoveltyTable

MIN_ACTION_WEIGHT = 1e-30
"""Keeps an action's weight positive, for when all more probable actions are solved."""


class RolloutSearch:
    """Runs rollouts from `root`, restricted to the descendants for which `is_in_subtree` is true.

    A node is solved if it ends the episode, is outside that region, is not novel, or has only
    solved children.
    """

    def __init__(
        self,
        search: WidthSearch,
        root: Node,
        is_in_subtree: Callable[[Node], bool] = lambda _: True,
    ):
        self._search, self.root, self._is_in_subtree = search, root, is_in_subtree
        self._table: NoveltyTable | None = None

    def clear_table(self) -> None:
        """Discards the novelty table, which `run_rollouts_until_exit` rebuilds from the nodes."""
        self._table = None

    def _list_inner_nodes(self) -> list[Node]:
        return sort_nodes_by_creation(
            list_subtree(self.root, lambda node: not node.is_done and self._is_in_subtree(node))
        )

    def reset_labels(self, *, enter_kept: bool) -> None:
        """Creates a new novelty table, and recomputes the solved labels of the existing nodes.

        With `enter_kept`, the atoms of those nodes are inserted into the table.
        """
        inner_nodes, self._table = self._list_inner_nodes(), NoveltyTable(self._search.atom_indexer)
        for node in inner_nodes:
            node.is_solved = False
        # The episode's first root, at depth 0, is inserted regardless of `enter_kept`.
        for node in inner_nodes if enter_kept else inner_nodes[: not self.root.depth]:
            node.is_solved = not self._table.insert_atoms(self._search.get_atoms(node), node.depth)
        for node in reversed(inner_nodes):
            node.is_solved = node.is_solved or not _list_unsolved_actions(node)

    def _mark_solved(self, node: Node) -> None:
        """Marks `node` solved, and each ancestor below the root whose actions are all solved."""
        node.is_solved = True
        while (node := node.parent) is not self.root and not _list_unsolved_actions(node):  # type: ignore[assignment]
            node.is_solved = True

    def _sample_action(self, node: Node, actions: list[int]) -> int:
        logits, random = node.successor.logits, self._search.random
        if logits is None:
            return random.choice(actions)
        if node.weights is None:
            max_logit = max(logits[action] for action in node.legal_actions)
            node.weights = [
                math.exp(min(0, logit - max_logit)) + MIN_ACTION_WEIGHT for logit in logits
            ]
        return random.choices(actions, [node.weights[action] for action in actions])[0]

    def run_rollouts_until_exit(self) -> ExpansionGenerator:
        """Returns the next new node outside the region, or None once the root is solved."""
        get_atoms = self._search.get_atoms
        if self._table is None:
            self._table = NoveltyTable(self._search.atom_indexer)
            for inner_node in self._list_inner_nodes():
                self._table.insert_atoms(get_atoms(inner_node), inner_node.depth)
        table, node = self._table, self.root
        while (actions := _list_unsolved_actions(node)) or node is not self.root:
            if not actions:
                # The state has no legal action.
                should_descend, child = False, node
            elif existing_child := node.children.get(action := self._sample_action(node, actions)):
                should_descend, child = (
                    table.is_still_novel(get_atoms(existing_child), existing_child.depth),
                    existing_child,
                )
            else:
                child = yield node, action
                if not (child.is_done or self._is_in_subtree(child)):
                    self._mark_solved(child)
                    return child
                should_descend = not child.is_done and table.insert_atoms(
                    get_atoms(child), child.depth
                )
            if not should_descend:
                self._mark_solved(child)
            node = child if should_descend else self.root
        self._table = None
        return None


def _list_unsolved_actions(node: Node) -> list[int]:
    children = node.children
    return [
        action
        for action in node.legal_actions
        if action not in children or not children[action].is_solved
    ]


class RolloutIW(WidthSearch):
    """Runs rollouts from the root until a state is not novel, for depth on a small budget."""

    def __init__(
        self, actions: int, *, enter_kept: bool = False, **options: Unpack[WidthSearchOptions]
    ):
        """With `enter_kept`, nodes retained by `advance` are inserted into the novelty table."""
        super().__init__(actions, **options)
        self._enter_kept = enter_kept

    def reset_for_root(self) -> None:
        self._rollouts = RolloutSearch(self, self.root)
        self._rollouts.reset_labels(enter_kept=self._enter_kept)

    def generate_expansions(self) -> ExpansionGenerator:
        return self._rollouts.run_rollouts_until_exit()
