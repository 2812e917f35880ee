"""Detects action bounds that are probably placeholders, for `train` and `check`."""

import numpy as np
from gymnasium import spaces

from plywise.core.action_codec import UNBOUNDED_FLOAT, UNBOUNDED_INTEGER
from plywise.core.spaces import get_leaf_spaces

WIDE_RANGE = 2000
"""Any finite range of at least this width is reported."""
WIDE_SIGNED_BOUND = 100
"""A range that extends at least this far on both sides of zero is also reported."""


def describe_wide_action_bounds(action_space: spaces.Space) -> str | None:
    """Returns a warning that names the first continuous action with very wide finite bounds."""
    for leaf in get_leaf_spaces(action_space, "action"):
        if not isinstance(box := leaf.space, spaces.Box):
            continue
        unbounded_threshold = (
            UNBOUNDED_FLOAT if np.dtype(box.dtype).kind == "f" else UNBOUNDED_INTEGER
        )
        lows, highs = (np.ravel(x).astype(np.float64).tolist() for x in (box.low, box.high))
        for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
            is_wide = high - low >= WIDE_RANGE or min(-low, high) >= WIDE_SIGNED_BOUND
            if is_wide and max(-low, high) < unbounded_threshold:
                return (
                    f"{leaf.name} has bounds {low:g} to {high:g} at index {index}, which are too "
                    "wide to explore if only a small part of that range is useful: off-policy, "
                    "multi-agent and planning algorithms sample all of it; set the bounds to the "
                    "useful range"
                )
    return None
