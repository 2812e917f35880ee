"""The detection of programs that must not run on a task mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.core.task_parallelism import calls_external_code


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.sin, False),
        (lambda x: jax.debug.print("{}", x) or x, True),
        (lambda x: jax.pure_callback(np.sin, x, x), True),
    ],
)
def test_callback_is_found_in_a_nested_loop(function, expected):
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.map(jax.jit(function), x))(np.ones(2, np.float32))
    assert calls_external_code(jaxpr.jaxpr) == expected
