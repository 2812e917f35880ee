"""The adapter for PettingZoo's parallel (simultaneous-move) environments."""

import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.finite_checks import is_all_finite, require_finite
from plywise.core.multi_agent_codec import ABSENT, ACTING, TRUNCATED
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.gymnasium_env import (
    MASK_KEY,
    TimedAdapter,
    convert_to_float,
    extract_info_values,
    get_observation_mask,
)

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv


def _is_tuple_of_mappings(result: object, length: int) -> bool:
    return (
        isinstance(result, tuple)
        and [isinstance(item, Mapping) for item in result] == [True] * length
    )


class PettingZooEnvironment(TimedAdapter):
    env: ParallelEnv

    def __init__(self, env: ParallelEnv, *, simulator: bool, info_keys: Sequence[str]):
        self.env, self.is_simulator, self._info_keys = env, simulator, info_keys
        self._agents = list(getattr(env, "possible_agents", ()))
        if not self._agents:
            raise UsageError("the environment must list every agent in possible_agents")
        self.time_limit: int | None = getattr(env.unwrapped, "max_cycles", None)
        self.spec = Spec(
            observation_space=spaces.Tuple(list(map(env.observation_space, self._agents))),
            action_space=spaces.Tuple(list(map(env.action_space, self._agents))),
            agents=tuple(map(str, self._agents)),
        )
        self._codec, self._agent_indices = (
            self.spec.multi_agent_codec,
            {agent: index for index, agent in enumerate(self._agents)},
        )
        self._acting_indices: list[int] = []
        self._finished_indices: list[int] = []

    def reset(self, seed: int) -> TimeStep:
        result = self.env.reset(seed=seed)
        if not _is_tuple_of_mappings(result, 2):
            raise UsageError("the environment's reset must return dicts of observations and infos")
        if not self.env.agents:
            raise UsageError("the environment has no agents after its reset")
        self._acting_indices, self._finished_indices = [], []
        return self._make_time_step(result[0], {}, {}, {}, result[1])

    def step(self, action: Any) -> TimeStep:
        agent_actions = {self._agents[index]: action[index] for index in self._acting_indices}
        result = self._step_env(agent_actions)
        if not _is_tuple_of_mappings(result, 5):
            raise UsageError(
                "the environment's step must return dicts of observations, rewards, terminations, "
                f"truncations and infos; got {reprlib.repr(result)}"
            )
        return self._make_time_step(*result)

    def _update_agent_status(
        self, terminations: Mapping[Hashable, object], truncations: Mapping[Hashable, object]
    ) -> list[int]:
        """Returns each agent's status after a step: `ACTING`, `TRUNCATED` or `ABSENT`."""
        status = [ABSENT] * len(self._agents)
        for agent in self.env.agents:
            if agent not in self._agent_indices:
                raise UsageError(f"the agent {agent!r} is not among possible_agents")
            status[self._agent_indices[agent]] = ACTING
        # A finished agent stays absent for as long as a stale `env.agents` still lists it.
        self._finished_indices = [index for index in self._finished_indices if status[index]]
        for index in self._finished_indices:
            status[index] = ABSENT
        for index in self._acting_indices:
            terminated = terminations.get(self._agents[index])
            if terminated or truncations.get(self._agents[index]):
                status[index] = ABSENT if terminated else TRUNCATED
                self._finished_indices += [index] * (self._agents[index] in self.env.agents)
        return status

    def _make_time_step(
        self,
        observations: Mapping[Hashable, object],
        rewards: Mapping[Hashable, object],
        terminations: Mapping[Hashable, object],
        truncations: Mapping[Hashable, object],
        infos: Mapping[Hashable, Mapping[str, object]],
    ) -> TimeStep:
        status, raw_observations, masks, agent_rewards = (
            self._update_agent_status(terminations, truncations),
            {},
            {},
            [],
        )
        for index, agent in enumerate(self._agents):
            if agent not in rewards and index in self._acting_indices:
                raise UsageError(f"{agent} acted, but step returned no reward for it")
            reward = rewards.get(agent, 0.0)
            agent_rewards.append(
                reward
                if isinstance(reward, float)
                else convert_to_float(reward, f"{agent}'s reward")
            )
            if status[index]:
                if agent not in observations:
                    raise UsageError(f"{agent} acts next or was truncated, but has no observation")
                raw_observations[index] = observations[agent]
                mask = get_observation_mask(raw_observations[index])
                if mask is not None or (mask := infos.get(agent, {}).get(MASK_KEY)) is not None:
                    masks[index] = mask
        self._acting_indices = [
            index for index, agent_status in enumerate(status) if agent_status == ACTING
        ]
        self.raw_observation = {
            self._agents[index]: raw_observations[index] for index in self._acting_indices
        }
        joint_observation, mask = (
            self._codec.encode_observations(raw_observations, status),
            self.spec.actions.all_legal_mask,
        )
        if not is_all_finite(joint_observation):
            for name, columns in zip(
                self.spec.agents, self._codec.observation_columns, strict=True
            ):
                require_finite("observation", joint_observation[columns], f"for {name}")
        return TimeStep(
            joint_observation,
            self._codec.encode_masks(masks, status) if masks else mask,
            0,
            (float(sum(agent_rewards)),),
            not any(status),
            not self._acting_indices and any(status),
            self._average_info_values(infos) if self._info_keys else None,
            agent_rewards,
        )

    def _average_info_values(
        self, infos: Mapping[Hashable, Mapping[str, object]]
    ) -> NDArray[np.float32]:
        """Returns the mean of each logged info value over the agents that report it."""
        agent_values = [
            extract_info_values(infos.get(agent, {}), self._info_keys) for agent in self._agents
        ]
        return (
            np.ma.masked_invalid(np.array(agent_values)).mean(0).filled(np.nan).astype(np.float32)
        )
