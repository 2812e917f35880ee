"""The spaces of a dataset without an environment."""

import numpy as np
import pytest
from dataset_helpers import make_log
from gymnasium import spaces

from plywise import UsageError
from plywise.config.run_options import RunOptions
from plywise.core.spec import Spec
from plywise.datasets.dataset import Dataset
from plywise.datasets.options import DatasetOptions
from plywise.datasets.stored_spec import serialise_spec

INTEGERS = np.array([1, 2, 3, 1, 2, 3, 1, 2])
FLOATS = np.arange(8) / 8
MASKS = dict.fromkeys(["action_masks", "next_action_masks"], np.ones((8, 5)))


def infer_spec(overrides, **options):
    dataset = Dataset(make_log() | overrides, DatasetOptions(**options))
    dataset.read_transitions(dataset.spec)
    return dataset.spec


@pytest.mark.parametrize(
    ("actions", "options", "expected"),
    [
        (FLOATS, {}, spaces.Box(0, 0.875, (1,))),
        (INTEGERS, {"action_type": "continuous"}, spaces.Box(1, 3, (1,))),
        (INTEGERS * 1.0, {"action_type": "discrete"}, spaces.Discrete(3, start=1)),
        (INTEGERS, {"num_actions": 5}, spaces.Discrete(5)),
        (INTEGERS == 1, {}, spaces.Discrete(2)),
        (np.c_[INTEGERS, INTEGERS], {"num_actions": (4, 6)}, spaces.MultiDiscrete([4, 6])),
        (
            np.c_[INTEGERS, FLOATS],
            {"action_low": 0, "action_high": (5, 1)},
            spaces.Box(np.float32([0, 0]), np.float32([5, 1])),
        ),
        (
            {"gear": INTEGERS, "push": FLOATS},
            {"num_actions": 4, "action_low": -1, "action_high": 1},
            spaces.Dict(gear=spaces.Discrete(4), push=spaces.Box(-1, 1, (1,))),
        ),
        (
            (INTEGERS, INTEGERS),
            {"num_actions": (4, 6)},
            spaces.Tuple([spaces.Discrete(4), spaces.Discrete(6)]),
        ),
    ],
)
def test_action_space_comes_from_values_and_options(actions, options, expected, caplog):
    assert infer_spec({"actions": actions}, **options).action_space == expected
    has_inferred_bounds = isinstance(expected, spaces.Box) and "action_low" not in options
    assert ("limited to their recorded range" in caplog.text) == has_inferred_bounds


def test_masks_imply_discrete_actions():
    assert infer_spec({"actions": INTEGERS} | MASKS).action_space == spaces.Discrete(5)


def test_observation_space_has_the_structure_of_the_arrays():
    values = {"eye": np.zeros((8, 4, 4), np.uint8), "arm": {"count": INTEGERS, "angle": FLOATS}}
    scalar_space = spaces.Box(-np.inf, np.inf, (1,))
    spec = infer_spec({"observations": values, "next_observations": values})
    assert spec.observation_space == spaces.Dict(
        arm=spaces.Dict(angle=scalar_space, count=scalar_space),
        eye=spaces.Box(0, 255, (4, 4), np.uint8),
    )
    states = {"observations": INTEGERS, "next_observations": INTEGERS + 1}
    assert infer_spec(states, observation_type="discrete").observation_space == spaces.Discrete(
        4, start=1
    )
    assert infer_spec(states, observation_type="continuous").observation_space == scalar_space


def test_action_range_covers_all_sources():
    dataset = Dataset([make_log() | {"actions": FLOATS + shift} for shift in (0, -1)])
    assert dataset.spec.action_space == spaces.Box(-1, 0.875, (1,))


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"actions": INTEGERS}, {}, "all integers, from 1 to 3, .* set action_type"),
        ({"actions": INTEGERS * 1.0}, {}, "could be discrete or continuous"),
        ({"actions": np.c_[FLOATS, INTEGERS]}, {}, "all integers at index 1"),
        ({"actions": np.c_[FLOATS, INTEGERS]}, {"action_type": "discrete"}, "hybrid action"),
        ({"actions": INTEGERS * 10**4}, {"action_type": "discrete"}, "exceeds 10,000 categories"),
        ({"actions": INTEGERS}, {"num_actions": 3}, r"contains 3 in row 2, .* Discrete\(3\)"),
        (
            {"actions": INTEGERS},
            {"num_actions": (4, 4)},
            "one for each of the 1 action components; got 2",
        ),
        (
            {"actions": INTEGERS},
            {"num_actions": 4, "action_low": 0, "action_high": 1},
            "action_low has no effect",
        ),
        ({}, {"num_actions": 4, "action_type": "continuous"}, "requires discrete actions"),
        ({}, {"action_low": 0}, "must be set together"),
        ({}, {"action_low": 1, "action_high": 0}, "must not exceed action_high"),
        ({}, {"action_low": 0, "action_high": 1}, "contains -0.25 in row 0"),
        ({}, {"observation_type": "discrete"}, "observation_type has no effect"),
        ({"observations": INTEGERS}, {}, "categories or quantities; set observation_type"),
    ],
)
def test_ambiguous_or_contradictory_spaces_are_rejected(overrides, options, message):
    with pytest.raises(UsageError, match=message):
        infer_spec(overrides, **options)


def test_stored_spaces_must_agree_with_each_other_and_the_options():
    specs = [
        Spec(observation_space=spaces.Box(-99, 99, (2,)), action_space=spaces.Box(-x, x, (1,)))
        for x in (1, 2)
    ]
    first, second = (make_log() | {"spec": serialise_spec(spec)} for spec in specs)
    assert Dataset([make_log(), first]).spec == specs[0]
    with pytest.raises(UsageError, match=r"data\[1\] has the spaces .* but data\[0\] has"):
        Dataset([first, second]).spec  # noqa: B018
    with pytest.raises(UsageError, match="action_type has no effect with the data, which stores"):
        infer_spec(first, action_type="continuous")


def test_run_options_store_paths_and_require_data_for_its_options(tmp_path):
    assert RunOptions(data=[tmp_path]).data == str(tmp_path)
    assert RunOptions(data=["a.npz", "b.npz"]).data == ("a.npz", "b.npz")
    with pytest.raises(UsageError, match="action_type has no effect without data"):
        RunOptions(action_type="discrete")
