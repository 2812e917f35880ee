"""The GRU, checked against Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from module_helpers import fill_with
from random_arrays import sample_normal

from plywise.networks.recurrent import GRU

KEY = jax.random.key(0)


def test_gru_matches_equinox_and_resets_at_episode_start():
    cell, inputs, state = eqx.nn.GRUCell(2, 3, key=KEY), sample_normal(4, 1, 2), sample_normal(1, 3)
    cell = eqx.tree_at(lambda cell: cell.bias_n, cell, jnp.zeros(3))
    gru = fill_with(GRU(2, 3), cell.weight_ih.T, cell.weight_hh.T, cell.bias[None, None])
    is_first = np.array([[False], [False], [True], [False]])
    actual, expected = jax.jit(GRU.__call__)(gru, inputs, is_first, state), state[0]
    for step_index in range(4):
        expected = eqx.filter_jit(cell)(
            inputs[step_index, 0], np.where(is_first[step_index], 0, expected)
        )
        np.testing.assert_allclose(actual[step_index, 0], expected, atol=1e-5)
