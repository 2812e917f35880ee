"""Resets the finished instances of a vectorised JAX environment, inside a compiled rollout.

Every episode starts from its own sample of the initial distribution. The sample depends only on the
instance's key, so both strategies give the same episodes, and differ only in their cost.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Bool, PyTree, UInt32

from plywise.core.devices import uses_cpu_kernels
from plywise.core.environment import CompiledEnvironment
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import select_tree

type BatchKeys = UInt32[Array, "envs 2"]
type BatchReset = Callable[[BatchKeys], PyTree]
"""Maps raw key data to the initial values of as many instances."""
type ResetStrategy = Callable[[BatchReset, BatchKeys, Bool[Array, " envs"], PyTree], PyTree]
"""Maps (reset, keys, done mask, values) to the values with those in the done mask replaced."""

MAX_CHEAP_RESET_COST = 2**16
"""The largest cost, in array elements, of a reset that runs for every instance at every step."""
OPERATION_COST, RANDOM_NUMBER_COST = 64, 8
"""The costs of starting an operation and of one random number, relative to one array element."""
WHILE_LOOP_TRIP_COUNT = 16
ENVS_PER_RESET = 16
"""An on-demand batch has one reset for this many instances."""


def reset_all_and_select(
    reset: BatchReset, keys: BatchKeys, done_mask: Bool[Array, " envs"], values: PyTree
) -> PyTree:
    """Computes a reset for every instance, which needs no control flow."""
    return select_tree(done_mask, reset(keys), values)


def reset_on_demand(
    reset: BatchReset, keys: BatchKeys, done_mask: Bool[Array, " envs"], values: PyTree
) -> PyTree:
    """Computes small batches of resets until every instance in `done_mask` has one."""
    num_envs = len(done_mask)
    batch_size = -(-num_envs // ENVS_PER_RESET)

    def reset_next_batch(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        pending_mask, values = carry
        # The unused rows of a batch get an index out of bounds, and so are not written.
        (indices,) = jnp.nonzero(pending_mask, size=batch_size, fill_value=num_envs)
        return jax.tree.map(
            lambda leaf, rows: leaf.at[indices].set(rows, mode="drop"),
            (pending_mask, values),
            (False, reset(keys.at[indices].get(mode="clip"))),
        )

    initial_carry = done_mask, values
    return jax.lax.while_loop(lambda carry: carry[0].any(), reset_next_batch, initial_carry)[1]


def _sum_over_equations(jaxpr: Jaxpr, get_value: Callable[[str, int], int]) -> int:
    """Sums `get_value(primitive name, output size)` over the operations that `jaxpr` executes."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if inner_jaxprs := list(jaxprs_in_params(equation.params)):
            trip_counts = {"while": WHILE_LOOP_TRIP_COUNT, "scan": equation.params.get("length", 1)}
            inner_total = sum(_sum_over_equations(inner, get_value) for inner in inner_jaxprs)
            total += trip_counts.get(name, 1) * inner_total
        else:
            shapes = (getattr(output.aval, "shape", ()) for output in equation.outvars)
            total += get_value(name, sum(map(math.prod, shapes)))
    return total


def choose_reset_strategy(env: CompiledEnvironment, num_envs: int) -> ResetStrategy:
    """Returns the cheaper strategy, by a rule on the traced `env.reset` and the current device."""
    reset = jax.make_jaxpr(env.reset)(env.parameters, jax.eval_shape(wrap_key, DUMMY_KEY)).jaxpr
    random_count = _sum_over_equations(reset, lambda name, size: size * (name == "random_bits"))
    cost = _sum_over_equations(reset, lambda _, size: OPERATION_COST + size)
    is_expensive = cost + RANDOM_NUMBER_COST * random_count > MAX_CHEAP_RESET_COST
    # A CPU enters a loop at no cost, whereas an accelerator waits for the host. It also generates a
    # short random vector per instance several times slower than one number per instance.
    is_slow_on_cpu = uses_cpu_kernels() and random_count > 1 and num_envs >= ENVS_PER_RESET
    return reset_on_demand if is_expensive or is_slow_on_cpu else reset_all_and_select
