"""Collection of transitions with a scripted agent."""

import jax.numpy as jnp

import plywise
from plywise.collectors.base import StepCounters
from plywise.collectors.factory import create_collector
from plywise.core.agent import Decision, Schedule
from plywise.envs.factory import EnvFactory


class FirstLegalAgent:
    """Takes the first legal discrete action, or the continuous action 1. Its carry counts steps."""

    options = plywise.PPO()

    def init_carry(self, num_envs):
        return jnp.zeros(num_envs, jnp.int32)

    def act(self, policy, carry, observation, action_mask, key, *, explore):
        action = action_mask.argmax(-1) if action_mask.size else jnp.ones((len(carry), 1))
        return Decision(action, carry + 1, carry)


def collect_transitions(factory, steps, num_envs=1, seed=0, **kwargs):
    with EnvFactory(factory, kwargs) as env_factory:
        collector = create_collector(
            env_factory, FirstLegalAgent(), Schedule(steps, 0), num_envs, ()
        )
        collector.start_collection(seed)
        return collector.collect_trajectory((), StepCounters(0, 0, 0))
