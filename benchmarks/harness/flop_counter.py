"""Counts the matrix-multiplication FLOPs of a JAX function, and measures the peak FLOP/s."""

import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


def measure_peak_flops():
    """Returns the peak float32 FLOP/s of NumPy or JAX on a 2048 x 2048 matrix multiplication."""
    matrix = np.ones((2048, 2048), np.float32)
    device_matrix, jit_matmul = jax.device_put(matrix), jax.jit(lambda x: x @ x)
    seconds = []
    for run_matmul in [
        lambda: matrix @ matrix,
        lambda: jit_matmul(device_matrix).block_until_ready(),
    ] * 5:
        start_time = time.perf_counter()
        run_matmul()
        seconds.append(time.perf_counter() - start_time)
    return 2 * 2048**3 / min(seconds)


def make_flop_counter(function):
    """Returns a function of the same arguments that counts the matmul FLOPs of `function`."""

    @jax.jit
    def count_flops(*arguments):
        closed_jaxpr = jax.make_jaxpr(function)(*arguments)
        pruned_jaxpr, _ = dce_jaxpr(
            closed_jaxpr.jaxpr, [True] * len(closed_jaxpr.out_avals), instantiate=True
        )
        return _evaluate_jaxpr(
            core.ClosedJaxpr(pruned_jaxpr, closed_jaxpr.consts), jax.tree.leaves(arguments)
        )[1]

    return count_flops


def _contains_matmul(equation):
    inner_equations = (
        inner_equation
        for jaxpr in core.jaxprs_in_params(equation.params)
        for inner_equation in jaxpr.eqns
    )
    return equation.primitive.name == "dot_general" or any(map(_contains_matmul, inner_equations))


def _evaluate_jaxpr(closed_jaxpr, arguments, cache=None):
    """Returns the outputs of `closed_jaxpr`, which control flow may depend on, and its FLOP count.

    An equation in `cache` with the same inputs counts once, as after common subexpression
    elimination.
    """
    jaxpr, total_flops, cache = closed_jaxpr.jaxpr, jnp.float32(0), {} if cache is None else cache
    values = dict(
        zip(jaxpr.constvars + jaxpr.invars, [*closed_jaxpr.consts, *arguments], strict=True)
    )

    def read_atoms(atoms):
        return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        name, parameters, inputs = (
            equation.primitive.name,
            equation.params,
            read_atoms(equation.invars),
        )
        identities = (id(x) if isinstance(x, jax.Array) else repr(x) for x in inputs)
        key = name, *parameters.items(), *identities
        if key in cache:
            outputs, flops = cache[key][0], 0
        elif not _contains_matmul(equation):
            outputs, flops = _evaluate_equation(equation, jaxpr, read_atoms), 0
        elif name in COUNTING_RULES:
            outputs, flops = COUNTING_RULES[name](inputs, **parameters)
        else:
            outputs, flops = _evaluate_jaxpr(
                parameters.get("jaxpr") or parameters["call_jaxpr"], inputs, cache
            )
        # The cache references the inputs, so that no other array can reuse their `id`.
        cache[key], total_flops = (outputs, inputs), total_flops + flops
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars), total_flops


def _evaluate_equation(equation, jaxpr, read_atoms):
    free_variables = [*dict.fromkeys(x for x in equation.invars if isinstance(x, core.Var))]
    fields = {
        "constvars": [],
        "invars": free_variables,
        "outvars": equation.outvars,
        "eqns": [equation],
    }
    single_equation = jaxpr.replace(**fields, debug_info=jaxpr.debug_info.with_unknown_names())
    return core.jaxpr_as_fun(core.ClosedJaxpr(single_equation, []))(*read_atoms(free_variables))


def _count_dot_general(inputs, dimension_numbers, **_):
    result = lax.dot_general(*inputs, dimension_numbers)
    contracted_size = math.prod(inputs[0].shape[axis] for axis in dimension_numbers[0][0])
    return [result], 2.0 * result.size * contracted_size


def _count_while(inputs, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
    constant_count = cond_nconsts + body_nconsts

    def run_body(carry):
        outputs, flops = _evaluate_jaxpr(body_jaxpr, inputs[cond_nconsts:constant_count] + carry[0])
        return outputs, carry[1] + flops

    def check_condition(carry):
        return core.jaxpr_as_fun(cond_jaxpr)(*inputs[:cond_nconsts], *carry[0])[0]

    return lax.while_loop(check_condition, run_body, (inputs[constant_count:], jnp.float32(0)))


def _count_scan(inputs, jaxpr, ft_in, length, reverse, **_):
    constants, initial_carry, sequences = map(list, ft_in.update(inputs).unpack())

    def run_body(carry, elements):
        outputs, flops = _evaluate_jaxpr(jaxpr, constants + carry + elements)
        return outputs[: len(initial_carry)], (outputs[len(initial_carry) :], flops)

    carry, (sequences, step_flops) = lax.scan(run_body, initial_carry, sequences, length, reverse)
    return carry + sequences, step_flops.sum()


def _count_cond(inputs, branches, **_):
    return lax.switch(
        inputs[0],
        [lambda x, branch=branch: _evaluate_jaxpr(branch, x) for branch in branches],
        inputs[1:],
    )


COUNTING_RULES = {
    "dot_general": _count_dot_general,
    "while": _count_while,
    "scan": _count_scan,
    "cond": _count_cond,
}
