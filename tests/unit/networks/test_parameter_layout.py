"""Conversion between modules, flat parameters and named arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise.core.errors import UsageError
from plywise.core.pytree import flatten_to_arrays, unflatten_from_arrays
from plywise.core.spec import Spec
from plywise.networks.mlp import MLP, Linear
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.output_layers import OutputLayers
from plywise.networks.parameter_layout import ParameterLayout

KEY = jax.random.key(0)


def make_counting_parameters(module):
    """Returns the layout of `module`, and parameters with the NumPy vector 0, 1, 2, ..."""
    layout = ParameterLayout(module)
    template = jax.eval_shape(layout.init, KEY)
    return layout, template.replace_vector(np.arange(template.vector.size, dtype=np.float32))


def test_numpy_vector_splits_into_named_views_in_field_order():
    layout, parameters = make_counting_parameters(MLP([2, 2, 1], "relu"))
    arrays = parameters.split_arrays()
    assert [(name, x.tolist()) for name, x in arrays.items()] == [
        ("layers/0/weight", [[0, 1], [2, 3]]),
        ("layers/0/bias", [[4], [5]]),
        ("layers/1/weight", [[6, 7]]),
        ("layers/1/bias", [[8]]),
    ]
    assert all(np.shares_memory(x, parameters.vector) for x in arrays.values())
    assert layout.unflatten_parameters(parameters).layers[1].weight.tolist() == [[6, 7]]
    batched_parameters = parameters.replace_vector(np.zeros((3, 9)))
    assert batched_parameters.split_arrays()["layers/1/weight"].shape == (3, 1, 2)


def test_structure_depends_only_on_names_and_shapes_and_survives_pickling():
    relu_parameters, tanh_parameters, wider_parameters = (
        make_counting_parameters(MLP([2, width, 1], activation))[1]
        for width, activation in ((2, "relu"), (2, "tanh"), (3, "relu"))
    )
    restored_parameters = pickle.loads(pickle.dumps(tanh_parameters))
    assert (
        jax.tree.structure(relu_parameters)
        == jax.tree.structure(restored_parameters)
        != jax.tree.structure(wider_parameters)
    )


def test_flat_parameters_are_stored_as_named_arrays_and_joined_by_name():
    parameters = make_counting_parameters(Linear(1, 1))[1]
    arrays = flatten_to_arrays("policy", {"actor": parameters})
    assert {name: x.tolist() for name, x in arrays.items()} == {
        "policy/actor/weight": [[0]],
        "policy/actor/bias": [[1]],
    }
    restored_parameters = unflatten_from_arrays("policy/actor", arrays, parameters)
    assert (restored_parameters.vector.tolist(), restored_parameters.shapes) == (
        [0, 1],
        parameters.shapes,
    )
    reordered_parameters = type(parameters)(parameters.vector, parameters.shapes[::-1])
    assert unflatten_from_arrays("policy/actor", arrays, reordered_parameters).vector.tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("bias", r"actor/bias has shape \(2,\)"), ("scale", "actor/scale is not in")],
)
def test_stored_network_with_a_different_or_additional_array_is_rejected(name, message):
    parameters = make_counting_parameters(Linear(1, 1))[1]
    arrays = flatten_to_arrays("actor", parameters) | {f"actor/{name}": np.zeros(2)}
    with pytest.raises(UsageError, match=message):
        unflatten_from_arrays("actor", arrays, parameters)


def test_output_layer_is_rescaled_by_name_at_any_position():
    layout, parameters = make_counting_parameters({"head": Linear(1, 2), "tail": Linear(1, 1)})
    heads = OutputLayers(layout, lambda module: (None, module["head"]))
    assert heads.head_indices.tolist() == [-1, 1, -1, 1]
    rescaled_parameters = jax.jit(
        lambda x: heads.shift_heads(heads.scale_heads(x, 2), jnp.float32([100, 10]))
    )(parameters)
    assert rescaled_parameters.vector.tolist() == [0, 2, 4, 16, 4, 5]
    with pytest.raises(ValueError, match="consecutive parameters"):
        layout.get_slice(lambda module: (module["head"].weight, module["tail"]))


def test_custom_network_keeps_the_names_and_initial_values_of_its_trainable_leaves():
    def make_network(key, example):
        weights = {"scale": jnp.float32([2, 3]), "count": jnp.int32(1), "shift": jnp.float32(4)}
        return jax.tree_util.Partial(lambda x, scale, count, shift: scale * x + shift, **weights)

    spec = Spec(observation_space=spaces.Box(-1, 1, (2,)), action_space=spaces.Discrete(2))
    encoder = ObservationEncoder(
        spec, "auto", normalise=False, memory_size=0, make_network=make_network
    )
    arrays = jax.device_get(jax.jit(ParameterLayout(encoder).init)(KEY)).split_arrays()
    assert {name: x.tolist() for name, x in arrays.items()} == {
        "custom/weights/1/scale": [2, 3],
        "custom/weights/1/shift": 4,
    }
