"""Adapts a user function to the evaluator, so that it runs the same episodes as a policy."""

import contextlib
import inspect
from annotationlib import Format
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plywise.core.environment import VectorEnv
from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.random_actions import RandomGenerator, sample_random_actions
from plywise.evaluation.opponents import Player, PlayerInput, make_random_player

RANDOM_POLICY = "random"


class FunctionPolicy:
    steps = 0

    def __init__(self, function: Callable[..., object], spec: Spec, team: str | None):
        """In a multi-agent environment, `function` controls `team`, or all agents if it is None."""
        self._function, self.spec = function, spec
        self._agent_indices = (
            spec.multi_agent_codec.get_member_indices(team)
            if team and spec.agents
            else range(len(spec.agents))
        )
        self._accepts_mask = False
        # A function implemented in C may have no signature.
        with contextlib.suppress(ValueError):
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
            self._accepts_mask = "action_mask" in signature.parameters
        self._reset_function = getattr(getattr(function, "__self__", function), "reset", None)

    def make_player(self, vector_env: VectorEnv) -> Player:
        """Returns a `Player` for one instance. Its carry is None, and then the last raw action."""

        def select_actions(
            carry: list[object] | None, player_input: PlayerInput, generator: RandomGenerator
        ) -> tuple[NDArray, list[object] | None]:
            if not player_input.active_mask[0]:
                return np.zeros(1, np.int32), carry
            observation = vector_env.get_raw_observation()
            return self(observation, player_input.time_step, is_first=carry is None)

        return select_actions

    def __call__(
        self, observation: Any, time_step: TimeStep, *, is_first: bool
    ) -> tuple[NDArray, list[object]]:
        """Returns the encoded action and the raw action, each as a batch of size 1."""
        if is_first and self._reset_function:
            self._reset_function()
        codec, mask = self.spec.actions, time_step.action_mask[0]
        if self.spec.agents:
            raw_action: object = self._select_joint_action(observation, mask)
        else:
            raw_action = self._call_function(observation, mask.copy())
        action = codec.encode_action(raw_action)
        if not codec.is_legal(mask, action):
            raise UsageError(
                f"the function returned the illegal action {raw_action!r}; to receive the action "
                "mask, add a parameter named action_mask"
            )
        return action[None], [codec.cast_to_space(raw_action)]

    def _call_function(self, observation: object, mask: object) -> object:
        should_pass_mask = self._accepts_mask and self.spec.actions.sizes
        return self._function(observation, **({"action_mask": mask} if should_pass_mask else {}))

    def _select_joint_action(
        self, observations: Mapping[Hashable, object], mask: NDArray
    ) -> tuple[object, ...]:
        """Returns one raw action per agent, calling the function for the agents it controls."""
        codec = self.spec.multi_agent_codec
        controlled_agents = {
            agent: agent_index
            for agent in observations
            if (agent_index := codec.get_index(agent)) in self._agent_indices
        }
        masks = {
            agent: mask[codec.mask_columns[index]] for agent, index in controlled_agents.items()
        }
        actions = (
            self._call_function({agent: observations[agent] for agent in controlled_agents}, masks)
            if controlled_agents
            else {}
        )
        if not isinstance(actions, Mapping) or controlled_agents.keys() - actions.keys():
            raise UsageError(
                "the function must return a mapping with an action for each of "
                f"{list(controlled_agents)}"
            )
        # The other agents get arbitrary legal actions as placeholders.
        placeholder_actions = sample_random_actions(
            self.spec.actions, mask[None], np.random.default_rng(0)
        )
        raw_actions = list(self.spec.actions.decode_actions(placeholder_actions)[0])
        for agent, index in controlled_agents.items():
            raw_actions[index] = actions[agent]
        return tuple(raw_actions)


class RandomPolicy(FunctionPolicy):
    """Selects uniformly random legal actions, for a whole batch at once."""

    def __init__(self, spec: Spec):
        self.spec = spec

    def make_player(self, vector_env: VectorEnv) -> Player:
        return make_random_player(self.spec)
