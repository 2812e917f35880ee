"""Selects the collector for an agent and an environment."""

from jaxtyping import PyTree

from plywise.collectors.base import Collector
from plywise.collectors.host_collector import HostCollector
from plywise.collectors.jax_collector import JaxCollector
from plywise.collectors.queued_collector import QueuedCollector, get_chunk_steps
from plywise.core.agent import Agent, Schedule
from plywise.core.environment import BatchedEnvironment, CompiledEnvironment
from plywise.envs.factory import EnvFactory


def create_collector(
    env_factory: EnvFactory,
    agent: Agent,
    schedule: Schedule,
    num_envs: int,
    policy_shapes: PyTree,
    *,
    may_prefetch: bool = True,
) -> Collector:
    """Returns a collector of `num_envs` instances, for policies shaped like `policy_shapes`.

    `may_prefetch` is false if the caller overlaps whole rollouts with the updates.
    """
    simulator_access = agent.options.requirements.simulator_access
    if simulator_access == "in_act":
        # Creating the search bridge rejects a stochastic simulator.
        _ = env_factory.search_bridge
    elif simulator_access == "on_host":
        # Imported lazily, so that other algorithms do not load the search modules.
        from plywise.collectors.width_collector import WidthCollector

        return WidthCollector(env_factory, agent, num_envs)  # type: ignore[arg-type]
    if isinstance(env_factory.first_env, CompiledEnvironment):
        return JaxCollector(env_factory.first_env, agent, schedule, num_envs, policy_shapes)
    if isinstance(env := env_factory.first_env, BatchedEnvironment) and env.has_reset_steps:
        step_schedule = schedule._replace(rollout_steps=get_chunk_steps(schedule.rollout_steps))
        step_collector = HostCollector(
            env_factory, agent, step_schedule, num_envs, policy_shapes, may_prefetch
        )
        return QueuedCollector(step_collector, schedule.rollout_steps)
    return HostCollector(env_factory, agent, schedule, num_envs, policy_shapes, may_prefetch)
