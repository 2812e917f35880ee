"""The MLP and layer normalisation, checked against Equinox."""

import equinox as eqx
import jax
import numpy as np
import pytest
from module_helpers import fill_randomly
from random_arrays import sample_normal

from plywise.networks.mlp import MLP


@pytest.mark.parametrize("layer_norm", [False, True])
def test_mlp_matches_its_equation_with_equinox_layer_norm(layer_norm):
    mlp, rows = fill_randomly(MLP([3, 5, 2], "tanh", layer_norm=layer_norm)), sample_normal(4, 3)
    pre_activations = rows @ mlp.layers[0].weight.T + mlp.layers[0].bias.T
    if layer_norm:
        (norm,), reference = mlp.norms, eqx.nn.LayerNorm(5, use_weight=False, use_bias=False)
        pre_activations = jax.jit(jax.vmap(reference))(pre_activations) * norm.scale.T + norm.bias.T
    expected = np.tanh(pre_activations) @ mlp.layers[1].weight.T + mlp.layers[1].bias.T
    outputs, hidden_outputs = jax.jit(
        lambda mlp: (mlp.apply_to_rows(rows), mlp.apply_hidden_layers(rows.T))
    )(mlp)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(hidden_outputs.T, np.tanh(pre_activations), atol=1e-5)
