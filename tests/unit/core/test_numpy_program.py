"""`NumpyProgram` against XLA's evaluation of the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from plywise.core.numpy_program import MAX_BUFFER_SIZE, MAX_STEPS, make_numpy_program


def apply_every_rule(weights, x, mask):
    positive_x = abs(x) + 0.5
    first_part, second_part = jnp.split(x, [1], axis=1)
    return (
        [f(positive_x) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt)],
        [f(x) for f in (jnp.exp, jnp.expm1, jnp.sign, jnp.square, jnp.tanh, jax.nn.sigmoid)],
        [f(x, x.max()) for f in (lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt, lax.div)],
        [f(axis) for axis in (0, 1) for f in (x.sum, x.min, x.argmax, mask.any, mask.all)],
        jax.nn.log_softmax(jnp.where(mask, x, -1e9)),
        (~mask | jnp.isfinite(x / 0) & mask).astype(jnp.int32) * jnp.arange(3)[None],
        lax.clamp(-0.5, x**3, 0.5) + x[:, :0].sum(1, keepdims=True),
        jax.nn.relu(x @ weights[:6].reshape(3, 2)) - jnp.exp(weights[6:])[None],
        jnp.einsum("ij,ik->jk", x, x),
        x @ weights[:3],
        x[0] @ x[1],
        weights.reshape(2, 2, 2) @ x[:, :2, None],
        x.T.reshape(2, 3),
        lax.slice(x, (0, 0), (2, 3), (1, 2)),
        jnp.concatenate([second_part, x[:, :0], -first_part], axis=1),
        lax.optimization_barrier(x[1, 2]),
    )


def test_every_rule_matches_xla_on_successive_inputs():
    generator, function = np.random.default_rng(0), jax.jit(apply_every_rule)
    weights = generator.normal(size=8).astype(np.float32)
    inputs = [
        (generator.normal(size=(2, 3)).astype(np.float32), generator.random((2, 3)) < 0.7)
        for _ in range(3)
    ]
    program = make_numpy_program(function.trace(weights, *inputs[0]))
    program.set_constants(weights)
    # All calls precede the comparisons, so a result that aliased a buffer would be overwritten.
    for arguments, results in [(arguments, program(*arguments)) for arguments in inputs]:
        expected_results = jax.tree.leaves(function(weights, *arguments))
        for actual, expected in zip(results, expected_results, strict=True):
            np.testing.assert_allclose(actual, np.asarray(expected), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.random.normal(jax.random.key(0), x.shape),
        lambda x: lax.cond(x[0] > 0, jnp.exp, jnp.tanh, x),
        lambda x: lax.scan(lambda empty, value: (empty + 1, -value), x[:0], x),
        lambda x: x.astype(jnp.int32),
        lambda x: x.argmax() // 2,
        lambda x: x.astype(jnp.bfloat16),
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: x[0] * jnp.ones(MAX_BUFFER_SIZE + 1),
        lambda x: sum([x] * (MAX_STEPS + 1)),
    ],
)
def test_unsupported_or_large_function_gives_no_program(function):
    traced = jax.jit(lambda _, x: function(x)).trace((), np.ones(2, np.float32))
    assert make_numpy_program(traced) is None
