"""Combines the policy's and the opponent's actions in one evaluation step, in NumPy or JAX."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.types import NumpyOrJaxArray
from plywise.envs.random_actions import RandomGenerator, sample_legal_indices
from plywise.evaluation.opponents import Player, PlayerInput
from plywise.evaluation.results import EvaluationOptions


class SelectorCarry(NamedTuple):
    policy: PyTree
    opponent: PyTree
    observation: NumpyOrJaxArray | None
    """The last observation that the policy received, if observations are dropped."""


class ActionSelector(NamedTuple):
    options: EvaluationOptions
    policy: Player
    opponent: Player | None
    team_mask: NDArray[np.bool_] | None
    """The columns of a joint action that the policy controls, if it controls one team."""
    mark_missing_observations: Callable[[PyTree, NumpyOrJaxArray], PyTree] | None

    def select_actions(
        self,
        carry: SelectorCarry,
        player_input: PlayerInput,
        policy_players: NumpyOrJaxArray,
        step_index: NumpyOrJaxArray | int,
        generator: RandomGenerator,
    ) -> tuple[NumpyOrJaxArray, SelectorCarry]:
        """Returns the actions for the active episodes of `player_input`, and the next carry."""
        time_step, active_mask = player_input.time_step, player_input.active_mask
        xp, is_policy_turn = active_mask.__array_namespace__(), time_step.player == policy_players
        policy_input = player_input._replace(active_mask=active_mask & is_policy_turn)
        policy_carry, opponent_carry, observation = carry
        if self.options.drop_observations:
            assert self.mark_missing_observations and observation is not None
            drop_mask = generator.random(active_mask.shape) < self.options.drop_observations
            drop_mask &= step_index > 0
            observation = xp.where(drop_mask[:, None], observation, time_step.observation)
            policy_carry = self.mark_missing_observations(policy_carry, drop_mask)
            policy_input = policy_input._replace(
                time_step=time_step._replace(observation=observation)
            )
        actions, policy_carry = self.policy(policy_carry, policy_input, generator)
        if self.opponent:
            opponent_input = player_input._replace(
                active_mask=active_mask & ~is_policy_turn, key=None
            )
            opponent_actions, opponent_carry = self.opponent(
                opponent_carry, opponent_input, generator
            )
            policy_mask = is_policy_turn if self.team_mask is None else self.team_mask[None]
            actions = xp.where(policy_mask, actions, opponent_actions)
        if self.options.opening_moves:
            random_moves = sample_legal_indices(time_step.action_mask, generator)
            actions = xp.where(step_index < self.options.opening_moves, random_moves, actions)
        return actions, SelectorCarry(policy_carry, opponent_carry, observation)
