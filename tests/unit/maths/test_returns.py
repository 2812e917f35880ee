"""GAE and n-step returns, checked against hand-computed values."""

import jax.numpy as jnp
import pytest

from plywise.maths.returns import compute_gae, compute_n_step_returns


@pytest.mark.parametrize(("gae_lambda", "expected"), [(0.5, [3, 4, 2, 6]), (1.0, [4, 4, 2, 6])])
def test_gae_matches_hand_computation(gae_lambda, expected):
    def make_column(*values):
        return jnp.array(values)[:, None]

    # The TD errors are 1 + 2 - 1, 2 + 3 - 1, 3 + 0 - 1 and 4 + 3 - 1. Step 1 is truncated, and step
    # 2 terminates.
    arguments = make_column(1.0, 2, 3, 4), make_column(1.0, 1, 1, 1), make_column(4.0, 6, 100, 6)
    done_flags = make_column(False, False, True, False), make_column(False, True, False, False)
    assert (
        compute_gae(*arguments, *done_flags, discount=0.5, gae_lambda=gae_lambda).ravel().tolist()
        == expected
    )


@pytest.mark.parametrize(("discount", "expected"), [(0.5, [4, 9, 40]), (-0.5, [2, 5, 40])])
def test_n_step_returns_match_hand_computation(discount, expected):
    # For discount d, the returns are 1 + 2d + 8d^2, 2 + 4d + 20d^2 and the bootstrap value 40.
    rewards, bootstrap_indices = jnp.float32([[1, 2, 4, 1000]]), jnp.int32([[2, 3, 2]])
    assert compute_n_step_returns(
        rewards, bootstrap_indices, jnp.float32([[8, 20, 40]]), discount
    ).tolist() == [expected]
