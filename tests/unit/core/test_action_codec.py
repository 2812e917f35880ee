"""Encoding and decoding of actions and action masks."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from plywise import UsageError
from plywise.core.action_codec import ActionCodec
from plywise.core.spec import Spec

NESTED_SPACE = spaces.Dict(
    a=spaces.Box(-1, 1, (2, 2), np.float64),
    b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 1])]),
    c=spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16, start=[[0, 1], [-2, 0]]),
    d=spaces.Box(0, 255, (3,), np.uint8),
    seed=0,
)


def round_trip_spec(space):
    text = json.dumps(Spec(observation_space=space, action_space=space).to_json(), allow_nan=False)
    return Spec.from_json(json.loads(text))


@pytest.mark.parametrize(
    "space",
    [
        NESTED_SPACE,
        spaces.Discrete(3, start=-1),
        spaces.Box(2, 10, (), np.float32),
        spaces.Box(0, 1, (3,), bool),
        spaces.Box(np.float32([-np.inf, 0.1, -np.inf, 3]), np.float32([np.inf, np.inf, -2, 3])),
    ],
    ids=["nested", "offset", "scalar", "bool", "half-open"],
)
def test_any_action_decodes_into_its_space_and_survives_a_round_trip(space):
    codec, generator = round_trip_spec(space).actions, np.random.default_rng(0)
    indices = generator.integers(0, np.array(codec.sizes, int), (50, len(codec.sizes)))
    unbounded_actions = codec.join_components(
        indices, np.float32(generator.normal(0, 2, (50, codec.dimensions)))
    )
    for action in codec.decode_actions(unbounded_actions):
        assert space.contains(action)
        (decoded_action,) = codec.decode_actions(codec.encode_action(action)[None])
        np.testing.assert_allclose(
            *(spaces.flatten(space, x) for x in (decoded_action, action)), atol=1e-6
        )


def test_bounds_are_applied_once_and_integers_get_equal_intervals():
    normalised_actions = np.float32([[-1], [0], [0.5], [3]])
    assert np.ravel(
        ActionCodec(spaces.Box(2, 10, (1,))).decode_actions(normalised_actions)
    ).tolist() == [
        2,
        6,
        8,
        10,
    ]
    grid = np.linspace(-1, 1, 3000, dtype=np.float32)[:, None]
    integer_actions = ActionCodec(spaces.Box(0, 2, (1,), np.int8)).decode_actions(grid)
    assert np.bincount(np.ravel(integer_actions)).tolist() == [1000, 1000, 1000]


def test_integer_dtype_limit_is_treated_as_unbounded():
    codec = ActionCodec(spaces.Box(0, np.inf, (1,), np.int64))
    assert not codec.is_bounded.any()
    assert np.ravel(codec.decode_actions(np.float32([[-1], [2.2]]))).tolist() == [0, 2]


@pytest.mark.parametrize("action", [300, -255, 1.7, 51])
def test_invalid_integer_action_is_rejected_without_wrapping_or_rounding(action):
    with pytest.raises(UsageError, match="outside its space"):
        ActionCodec(spaces.Box(0, 50, (1,), np.uint8)).encode_action([action])


def test_mask_may_be_flat_or_nested_like_its_space():
    codec = ActionCodec(spaces.MultiDiscrete([2, 3]))
    for mask in ([1, 0, 0, 1, 1], (np.int8([1, 0]), np.int8([0, 1, 1])), [[1, 0], [0, 1, 1]]):
        assert codec.encode_mask(mask).tolist() == [1, 0, 0, 1, 1]
    with pytest.raises(UsageError, match="allows no action for component 1"):
        codec.encode_mask([1, 1, 0, 0, 0])
    assert codec.encode_mask([0, 1, 0, 0, 0], is_final=True).tolist() == [0, 1, 1, 1, 1]
    subspaces = {"z": spaces.Discrete(2), "m": spaces.Box(0, 1), "a": spaces.Discrete(3)}
    codec = ActionCodec(spaces.Dict(**subspaces))
    assert codec.encode_mask({"z": [0, 1], "a": [1, 0, 0]}).tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(UsageError, match="must be a dict"):
        codec.encode_mask([0, 1, 1, 0, 0])


@pytest.mark.parametrize("mask", [[0, 0, 0], [1, 1], [0, 1, 2]])
def test_invalid_mask_is_rejected(mask):
    with pytest.raises(UsageError, match="action mask"):
        ActionCodec(spaces.Discrete(3)).encode_mask(mask)
