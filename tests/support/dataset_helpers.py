"""A small log of three episodes, and a comparison of the transitions that datasets give."""

import numpy as np
from gymnasium import spaces

from plywise.core.spec import Spec
from plywise.datasets.dataset import load_dataset
from plywise.datasets.options import DatasetOptions

LOG_SPEC = Spec(observation_space=spaces.Box(-99, 99, (2,)), action_space=spaces.Box(-1, 1, (1,)))


def make_log(*excluded_names):
    """Returns episodes of 3, 3 and 2 steps. The second is truncated, and the others terminate."""
    positions = np.array([0.5, 1.5, 2.5, 10.5, 11.5, 12.5, 20.5, 21.5])
    observations = np.column_stack([positions, -positions / 2])
    arrays = {
        "observations": observations,
        "next_observations": observations + np.array([1, -0.5]),
        "actions": np.arange(8) / 8 - 0.25,
        "rewards": np.arange(8) + 0.25,
        "terminations": np.isin(np.arange(8), [2, 7]),
        "truncations": np.arange(8) == 5,
        "episodes": np.array([0, 0, 0, 1, 1, 1, 2, 2]),
        "steps": np.array([0, 1, 2, 0, 1, 2, 0, 1]),
    }
    return {name: array for name, array in arrays.items() if name not in excluded_names}


def select_rows(arrays, indices):
    return {name: array[indices] for name, array in arrays.items()}


def load_log(data, spec=LOG_SPEC, **options):
    return load_dataset(data, spec, DatasetOptions(**options))


def assert_same_transitions(actual, expected):
    np.testing.assert_equal(actual._asdict(), expected._asdict())
