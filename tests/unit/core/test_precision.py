import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import plywise
from plywise.core.precision import multiply_matrices, use_precision


def test_operands_are_rounded_and_results_and_gradients_are_float32():
    # bfloat16 has 8 significant bits, so it rounds 257 to 256.
    left, right = np.float32([[257]]), np.float32([[2]])
    compute = jax.jit(jax.value_and_grad(lambda x: multiply_matrices(left, x).sum()))
    assert compute(right) == (514, 257)
    with use_precision("bfloat16"):
        value, gradient = compute(right)
    assert (value, gradient) == (512, 256) and value.dtype == gradient.dtype == np.float32


def list_product_types(jaxpr):
    for equation in jaxpr.eqns:
        is_product = equation.primitive.name in ("dot_general", "conv_general_dilated")
        if is_product and min(x.aval.ndim for x in equation.invars) > 1:
            yield from (x.aval.dtype.name for x in equation.invars)
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from list_product_types(inner_jaxpr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("ppo", "CartPole-v1", {}),
        ("ppo", "gymnax/Breakout-MinAtar", {"recurrent": True}),
        ("alphazero", "pgx/tic_tac_toe", {}),
    ],
)
def test_every_matrix_product_of_an_update_is_bfloat16(monkeypatch, algorithm, env, options):
    class TracedError(Exception):
        pass

    def raise_types(jaxpr):
        raise TracedError(set(list_product_types(jaxpr)))

    # The builder traces one update for its memory check, before it compiles the training step.
    monkeypatch.setattr("plywise.training.memory_check.find_largest_intermediate", raise_types)
    with pytest.raises(TracedError) as error:
        plywise.train(algorithm, env, precision="bfloat16", **options)
    assert error.value.args[0] == {"bfloat16"}


@pytest.mark.slow
def test_a_bfloat16_run_resumes_in_bfloat16_and_exports_in_float32():
    pytest.importorskip("onnxruntime")
    options = {"num_envs": 2, "rollout_steps": 4, "hidden_sizes": [4], "eval_episodes": 0}
    run = plywise.train(
        "ppo", "CartPole-v1", steps=8, precision="bfloat16", export_format="onnx", **options
    )
    assert {x.dtype.name for x in jax.tree.leaves(run.policy.weights.networks)} == {"float32"}
    assert list(run.path.rglob("*.onnx"))
    assert plywise.resume(run, steps=8).config["precision"] == "bfloat16"
    with pytest.raises(plywise.UsageError, match="precision is 'bfloat16' in the stored"):
        plywise.resume(run, steps=16, precision="float32")
