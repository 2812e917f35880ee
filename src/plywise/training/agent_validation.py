"""Validates that a custom agent implements the agent protocol, before training starts."""

import jax
import numpy as np
from jaxtyping import Array

from plywise.agents.components.curiosity import CuriosityWrapper
from plywise.agents.components.options import ModelFreeOptions
from plywise.config.run_options import RunOptions
from plywise.core.agent import Agent, Decision, Learned, Schedule, WeightedMean
from plywise.core.errors import UsageError
from plywise.core.prng import DUMMY_KEY, KeyData, wrap_key
from plywise.core.spec import Spec


def validate_agent(agent: Agent, spec: Spec, num_envs: int) -> None:
    """Raises `UsageError` if the option names, schedule or `act` output of `agent` are invalid."""
    options, schedule, codec = agent.options, agent.schedule(num_envs), spec.actions
    for name in options.to_dict().keys() & {
        *RunOptions.get_names(),
        "algorithm",
        "env",
        "out",
        "seeds",
    }:
        raise UsageError(f"{name} is reserved as a run option; rename the algorithm's option")
    has_curiosity = isinstance(options, ModelFreeOptions) and options.curiosity_options.curiosity
    if has_curiosity and not isinstance(agent, CuriosityWrapper):
        raise UsageError("curiosity has no effect unless build returns super().build(spec)")
    if not isinstance(schedule, Schedule):
        raise UsageError(f"schedule must return a Schedule, got {schedule!r}")
    if (
        schedule.warmup_steps
        and not schedule.sampling
        and options.requirements.data_source == "online"
    ):
        raise UsageError(
            "warmup_steps must be 0 in a Schedule without sampling, because learn receives every "
            f"trajectory; got {schedule.warmup_steps}"
        )

    def compute_actor_output(observation: Array, key: KeyData) -> Decision:
        action_mask = jax.numpy.ones((num_envs, sum(codec.sizes)), bool)
        policy, carry = agent.init_policy(wrap_key(key)), agent.init_carry(num_envs)
        return agent.act(policy, carry, observation, action_mask, wrap_key(key), explore=True)

    observation_spec = jax.ShapeDtypeStruct(
        (num_envs, spec.observations.width), spec.observations.dtype
    )
    if not isinstance(
        actor_output := jax.eval_shape(compute_actor_output, observation_spec, DUMMY_KEY), Decision
    ):
        raise UsageError(f"act must return Decision(action, carry, extras), got {actor_output}")
    expected_shape = (
        (num_envs,) if codec.is_index else (num_envs, len(codec.sizes) + codec.dimensions)
    )
    expected_dtype, action = (
        np.dtype(np.int32 if codec.is_index else np.float32),
        actor_output.action,
    )
    if (getattr(action, "shape", None), getattr(action, "dtype", None)) != (
        expected_shape,
        expected_dtype,
    ):
        raise UsageError(
            f"for num_envs={num_envs}, act must return an action of type "
            f"{expected_dtype}{list(expected_shape)}, got {action}"
        )


def validate_update_output(update_output: object) -> None:
    """Raises `UsageError` unless `update_output` is a `Learned` with valid metrics."""
    if not isinstance(update_output, Learned):
        raise UsageError(
            f"learn must return Learned(state, metrics), got {type(update_output).__name__}"
        )
    if not update_output.metrics:
        raise UsageError(
            "learn must return at least one metric, such as loss/total, so that NaNs are detected"
        )
    for name, value in update_output.metrics.items():
        array = value.total if isinstance(value, WeightedMean) else value
        if "/" not in name or not isinstance(array, jax.Array):
            raise UsageError(f"a metric must be a JAX array named group/name, got {name!r}")
        if array.ndim != name.startswith("histogram/"):
            raise UsageError(
                f"the metric {name} has shape {array.shape}; reduce it to a scalar, such as its "
                "mean"
            )
