"""Encoding of observations into the flat vectors that agents receive."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from plywise import UsageError
from plywise.core.observation_codec import ObservationCodec
from plywise.core.spec import Spec

NESTED_SPACE = spaces.Dict(
    a=spaces.Box(-1, 1, (2, 2), np.float64),
    b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 1])]),
    c=spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16, start=[[0, 1], [-2, 0]]),
    d=spaces.Box(0, 255, (3,), np.uint8),
    seed=0,
)
IMAGE_SPACE = spaces.Dict(view=spaces.Box(0, 255, (3, 5), np.uint8), rest=NESTED_SPACE, seed=0)


def round_trip_spec(space):
    text = json.dumps(Spec(observation_space=space, action_space=space).to_json(), allow_nan=False)
    return Spec.from_json(json.loads(text))


def test_encoding_matches_gymnasium_after_a_json_round_trip():
    codec = round_trip_spec(NESTED_SPACE).observations
    for _ in range(20):
        value = NESTED_SPACE.sample()
        encoded_observation = codec.encode_observation(dict(reversed(value.items())))
        np.testing.assert_allclose(
            encoded_observation, spaces.flatten(NESTED_SPACE, value), rtol=1e-6
        )


@pytest.mark.parametrize("space", [NESTED_SPACE, IMAGE_SPACE, spaces.Discrete(3, start=2)])
def test_batch_encoding_equals_the_encoding_of_each_observation(space):
    codec, batched_space = ObservationCodec(space), batch_space(space, 5)
    batch = batched_space.sample()
    expected = [codec.encode_observation(value) for value in iterate(batched_space, batch)]
    np.testing.assert_array_equal(codec.encode_batch(batch, 5), np.array(expected), strict=True)
    with pytest.raises(UsageError, match=r"has shape \(5,.*but a batch of 4 has shape \(4,"):
        codec.encode_batch(batch, 4)


def test_images_stay_uint8_beside_float_fields_in_numpy_and_jax():
    codec, value = ObservationCodec(IMAGE_SPACE), IMAGE_SPACE.sample()
    row = codec.encode_observation(value)
    assert (row.dtype, row.size) == (np.uint8, 15 + 4 * spaces.flatdim(NESTED_SPACE))
    np.testing.assert_array_equal(jax.jit(lambda x: codec.encode_traced(jnp, x))(value), row)
    expected = np.concatenate([spaces.flatten(NESTED_SPACE, value["rest"]), value["view"].ravel()])
    np.testing.assert_allclose(jax.jit(codec.as_vector)(row[None])[0], expected, rtol=1e-6)
    np.testing.assert_array_equal(codec.encode_observation(codec.decode_row(row)), row)
    with pytest.raises(UsageError, match=r"\['view'\] is declared uint8, but contains 0.5"):
        codec.encode_observation(value | {"view": np.full((3, 5), 0.5)})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"a": np.zeros(4)}, r"observation\['a'\] has shape \(4,\)"),
        ({"b": (2, [[0], [0]])}, r"observation\['b'\]\[0\] 2 lies outside"),
        ({"b": 3}, r"observation\['b'\]\[0\] is missing"),
        ({"d": "abc"}, "must be numeric"),
    ],
)
def test_observation_outside_its_space_is_rejected_by_name(overrides, message):
    with pytest.raises(UsageError, match=message):
        ObservationCodec(NESTED_SPACE).encode_observation(NESTED_SPACE.sample() | overrides)
