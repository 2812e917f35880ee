"""Finds the episodes in the transitions of a dataset."""

import numpy as np
from numpy.typing import NDArray

from plywise.core.timestep import Transition


def find_episode_offsets(transitions: Transition[NDArray]) -> NDArray[np.intp]:
    """Returns [episodes + 1] row indices: episode `i` is the rows `offsets[i]:offsets[i + 1]`.

    A gap in the data also ends an episode. `transitions.extras[offsets[i]]` is false if episode `i`
    does not begin with an initial state, which is the case after a gap and for unordered rows.
    """
    return np.append(0, np.flatnonzero(transitions.terminated | transitions.truncated) + 1)
