"""Serialises a width-based search to arrays, so that a resumed run matches an uninterrupted one."""

from collections.abc import Callable

import numpy as np

from plywise.core.pytree import Arrays
from plywise.search.width.base import WidthSearch
from plywise.search.width.nodes import Reached

NETWORK_OUTPUT_FIELDS = ("features", "logits", "value", "abstract_features")
"""Stored per node, as the network has changed since. The simulator recomputes the other fields."""


def to_arrays(search: WidthSearch) -> Arrays:
    """Returns the tree of `search`. `expanded_features` has the keys of `expansion_counts`."""
    nodes, counts = search.list_nodes(), search.get_expansion_counts()
    node_indices = {node: index for index, node in enumerate(nodes)}
    field_names = [
        name for name in NETWORK_OUTPUT_FIELDS if getattr(search.root.successor, name) is not None
    ]
    arrays = {
        name: np.array([getattr(node.successor, name) for node in nodes]) for name in field_names
    }
    return arrays | {
        "parent": np.array([node_indices.get(node.parent, -1) for node in nodes]),  # type: ignore[arg-type, misc]
        "action": np.array([node.action for node in nodes]),
        "solved": np.array([node.is_solved for node in nodes]),
        "depth": np.array(search.root.depth),
        "expanded_features": np.array([np.frombuffer(key, np.int64) for key in counts], np.int64),
        "expansion_counts": np.array(list(counts.values()), np.int64),
    }


def from_arrays[State](
    search: WidthSearch, arrays: Arrays, root: Reached, step: Callable[[State, int], Reached]
) -> None:
    """Restores `search` from `arrays`, by replaying each node's action with `step` from `root`.

    The search must have been serialised immediately after `start` or `advance`.
    """

    def restore_network_outputs(index: int, successor: Reached) -> Reached:
        row = {name: arrays[name][index] for name in NETWORK_OUTPUT_FIELDS if name in arrays}
        return successor._replace(
            **{name: value if "features" in name else value.tolist() for name, value in row.items()}
        )

    search.start(restore_network_outputs(0, root))
    nodes, search.root.depth = [search.root], int(arrays["depth"])
    for index in range(1, len(arrays["parent"])):
        parent, action = nodes[arrays["parent"][index]], int(arrays["action"][index])
        nodes.append(
            search.add_child(
                parent, action, restore_network_outputs(index, step(parent.successor.state, action))
            )
        )
        nodes[-1].is_solved = bool(arrays["solved"][index])
    for features, count in zip(
        arrays["expanded_features"], arrays["expansion_counts"].tolist(), strict=True
    ):
        search.get_expansion_counts()[features.tobytes()] = count
    search.reset_for_root()
