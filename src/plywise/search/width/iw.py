"""IW(k) (Lipovetzky and Geffner, 2012)."""

from plywise.search.width.base import ExpansionGenerator, WidthSearch
from plywise.search.width.novelty import NoveltyTable


class IW(WidthSearch):
    """Breadth-first search that expands only the states with an atom not seen before."""

    def generate_expansions(self) -> ExpansionGenerator:
        # Retained nodes are revisited without simulator calls, in the same order as a new search.
        table, queue = NoveltyTable(self.atom_indexer), [self.root]
        table.insert_atoms(self.get_atoms(self.root), self.root.depth)
        for node in queue:
            for action in node.legal_actions:
                child = node.children.get(action) or (yield node, action)
                if not child.is_done and table.insert_atoms(self.get_atoms(child), child.depth):
                    queue.append(child)
