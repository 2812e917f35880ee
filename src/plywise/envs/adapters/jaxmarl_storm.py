"""JaxMARL's STORM environments, converted to the API of its other environments.

They differ in three ways: outputs are indexed by position and not by agent, only `__all__` is a
reliable flag in `dones`, and the declared observation spaces do not describe the observations.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

if TYPE_CHECKING:
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv


def is_storm(env: object) -> bool:
    return any(x.__module__.startswith("jaxmarl.environments.storm.") for x in type(env).__mro__)


def _infer_space(template: PyTree) -> spaces.Space:
    if isinstance(template, dict):
        return spaces.Dict({name: _infer_space(field) for name, field in template.items()})
    return spaces.Box(-np.inf, np.inf, template.shape, np.float32)


class StormWrapper:
    def __init__(self, env: MultiAgentEnv):
        self._env = env
        self.action_space, self.get_avail_actions = env.action_space, env.get_avail_actions
        self._templates = jax.eval_shape(lambda: self.reset(jax.random.key(0))[0])

    def observation_space(self, agent: int) -> spaces.Space:
        return _infer_space(self._templates[agent])

    def reset(self, key: PRNGKeyArray) -> tuple[dict[int, PyTree], PyTree]:
        observations, state = self._env.reset(key)
        return self._split_observations(observations), state

    def step_env(self, key: PRNGKeyArray, state: PyTree, actions: Mapping[int, Array]) -> tuple:
        agents = self._env.agents
        # `storm_2p` unpacks its actions, so from a dict it would read the keys.
        action_tuple = tuple(actions[agent] for agent in agents)
        observations, state, rewards, dones, info = self._env.step_env(key, state, action_tuple)
        rewards = {agent: rewards[agent] for agent in agents}
        dones = dict.fromkeys([*agents, "__all__"], dones["__all__"])
        return self._split_observations(observations), state, rewards, dones, info

    def _split_observations(self, observations: PyTree) -> dict[int, PyTree]:
        if not (isinstance(observations, dict) and "inventory" in observations):
            return {agent: observations[agent] for agent in self._env.agents}
        # `storm` stacks the grids on their first axis, and the inventories on their last.
        grids, inventories = observations["observations"], observations["inventory"]
        return {
            agent: {"observation": grids[agent], "inventory": inventories[:, agent]}
            for agent in self._env.agents
        }
