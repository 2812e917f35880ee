"""Estimates the duration of a run on a CPU and on a GPU, from the sizes of its traced programs.

The rates below are constants and not measurements, so that a configuration selects the same device
on every machine. A GPU has far more arithmetic throughput, but a launch latency per kernel.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import PyTree

from plywise.config.run_config import RunConfig
from plywise.core.agent import Agent, Decision
from plywise.core.environment import CompiledEnvironment
from plywise.core.jaxpr_types import get_array_type
from plywise.core.prng import DUMMY_KEY, KeyData, wrap_key
from plywise.core.spec import Spec

CPU_FLOPS_PER_SECOND, GPU_FLOPS_PER_SECOND = 5e10, 5e12
ELEMENT_FLOPS = 10
"""The cost of one element of an environment's operation, in matrix product FLOPs."""
GPU_STARTUP_SECONDS = 5.0
"""The additional compilation time on a GPU."""
GPU_NETWORK_SECONDS, GPU_UPDATE_SECONDS = 6e-5, 1.5e-4
"""The latency of one network evaluation, and of one update per time step of its sequences."""
GPU_OPERATION_SECONDS, GPU_TRANSFER_SECONDS = 5e-7, 1.5e-4
"""The latency of one operation of a JAX environment, and of one step of a host environment."""
UPDATE_FORWARD_PASSES = 3
"""A forward and a backward pass cost about this many forward passes."""


class EnvSize(NamedTuple):
    """The size of one step of one instance of a JAX environment."""

    operation_count: int
    element_count: int
    has_ordered_scatter: bool
    """Whether it has a scatter that a deterministic GPU program applies one index at a time."""


class RunSize(NamedTuple):
    """The sizes that determine the duration of a run. An action is one instance's decision."""

    num_envs: int
    action_count: int
    update_count: int
    action_flops: int
    update_flops: int
    sequential_evaluations: int
    """The number of network evaluations per action."""
    sequence_length: int
    env_steps_per_action: int


def _iterate_equations(jaxpr: Jaxpr, repeat_count: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Yields the equations of `jaxpr` at any depth, with the trip count of their scans."""
    for equation in jaxpr.eqns:
        inner_jaxprs = list(jaxprs_in_params(equation.params))
        is_scan = equation.primitive.name == "scan"
        if not inner_jaxprs or equation.primitive.name.startswith("scatter"):
            yield equation, repeat_count
            continue
        for inner_jaxpr in inner_jaxprs:
            trip_count = equation.params["length"] if is_scan else 1
            yield from _iterate_equations(inner_jaxpr, repeat_count * trip_count)


def _count_elements(equation: JaxprEqn) -> int:
    return sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)


def _count_product_flops(equation: JaxprEqn) -> int:
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = equation.params["dimension_numbers"]
        input_shape = get_array_type(equation.invars[0]).shape
        term_count = math.prod(input_shape[axis] for axis in contracted_axes)
    elif equation.primitive.name == "conv_general_dilated":
        _, *input_axes = equation.params["dimension_numbers"].rhs_spec
        kernel_shape = get_array_type(equation.invars[1]).shape
        term_count = math.prod(kernel_shape[axis] for axis in input_axes)
    else:
        return 0
    return 2 * term_count * _count_elements(equation)


def _is_ordered_scatter(equation: JaxprEqn) -> bool:
    """Returns whether the result of `equation` may depend on the order of duplicate indices."""
    name = equation.primitive.name
    if not name.startswith("scatter") or equation.params["unique_indices"]:
        return False
    is_float = jnp.issubdtype(get_array_type(equation.outvars[0]).dtype, jnp.floating)
    return name == "scatter" or (is_float and name not in ("scatter-min", "scatter-max"))


def measure_env(env: CompiledEnvironment) -> EnvSize:
    """Traces one step of `env`, without compiling it."""
    actions, key = env.spec.actions, jax.eval_shape(wrap_key, DUMMY_KEY)
    state, _ = jax.eval_shape(env.reset, env.parameters, key)
    action = jax.eval_shape(
        lambda: actions.join_components(
            jnp.zeros((1, len(actions.sizes)), jnp.int32), jnp.zeros((1, actions.dimensions))
        )[0]
    )
    return measure_step(jax.make_jaxpr(env.step)(env.parameters, state, action, key).jaxpr)


def measure_step(jaxpr: Jaxpr) -> EnvSize:
    equations = list(_iterate_equations(jaxpr))
    return EnvSize(
        sum(repeat_count for _, repeat_count in equations),
        sum(_count_elements(equation) * repeat_count for equation, repeat_count in equations),
        any(_is_ordered_scatter(equation) for equation, _ in equations),
    )


def count_network_flops(agent: Agent, spec: Spec) -> int:
    """Returns the FLOPs of the products in `agent.act` for one observation, each counted once."""

    def select_action(policy: PyTree, key_data: KeyData) -> Decision:
        observation = jnp.zeros((1, spec.observations.width), spec.observations.dtype)
        action_mask, carry = jnp.asarray(spec.actions.all_legal_mask)[None], agent.init_carry(1)
        return agent.act(policy, carry, observation, action_mask, wrap_key(key_data), explore=False)

    policy = jax.eval_shape(lambda: agent.init_policy(wrap_key(DUMMY_KEY)))
    jaxpr = jax.make_jaxpr(select_action)(policy, DUMMY_KEY).jaxpr
    return sum(_count_product_flops(equation) for equation, _ in _iterate_equations(jaxpr))


def measure_run(config: RunConfig, spec: Spec, network_flops: int) -> RunSize:
    """Returns the sizes of the run of the resolved `config`."""
    options, steps = config.algorithm.to_dict(), config.planned_steps or config.run_options.steps
    num_envs = config.run_options.num_envs
    schedule = config.algorithm.build(spec).schedule(num_envs)
    if sampling := schedule.sampling:
        sequence_length = sampling.history + sampling.window
        sample_count = sampling.batch_size * (sampling.observed or sequence_length)
    else:
        sequence_length = getattr(config.algorithm, "sequence_steps", 1)
        sample_count = options.get("batch_size", num_envs * schedule.rollout_steps)
    sequential_evaluations = 1 + options.get("simulations", 0)
    return RunSize(
        num_envs=num_envs,
        action_count=0 if config.run_options.updates else steps // schedule.steps_per_move,
        update_count=round(steps * schedule.updates_per_step),
        action_flops=network_flops * sequential_evaluations,
        update_flops=network_flops * sample_count * UPDATE_FORWARD_PASSES,
        sequential_evaluations=sequential_evaluations,
        sequence_length=sequence_length,
        env_steps_per_action=schedule.steps_per_move,
    )


def _count_run_flops(run: RunSize, env: EnvSize | None) -> int:
    env_flops = ELEMENT_FLOPS * env.element_count * run.env_steps_per_action if env else 0
    return run.action_count * (run.action_flops + env_flops) + run.update_count * run.update_flops


def estimate_cpu_seconds(run: RunSize, env: EnvSize | None) -> float:
    """`env` is None for a host environment, whose own time is the same on either device."""
    return _count_run_flops(run, env) / CPU_FLOPS_PER_SECOND


def estimate_gpu_seconds(run: RunSize, env: EnvSize | None) -> float:
    env_latency = env.operation_count * GPU_OPERATION_SECONDS if env else GPU_TRANSFER_SECONDS
    action_latency = (
        run.sequential_evaluations * GPU_NETWORK_SECONDS + run.env_steps_per_action * env_latency
    )
    return (
        GPU_STARTUP_SECONDS
        + run.action_count / run.num_envs * action_latency
        + run.update_count * run.sequence_length * GPU_UPDATE_SECONDS
        + _count_run_flops(run, env) / GPU_FLOPS_PER_SECOND
    )
