"""The adapter for PettingZoo's turn-based (AEC) environments with two players."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from gymnasium import spaces

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.gymnasium_env import (
    MASK_KEY,
    convert_to_float,
    extract_info_values,
    get_observation_mask,
)

if TYPE_CHECKING:
    from pettingzoo import AECEnv


class AecEnvironment:
    time_limit: int | None = None

    def __init__(self, env: AECEnv, *, simulator: bool, info_keys: Sequence[str]):
        self.env, self.is_simulator, self._info_keys = env, simulator, info_keys
        self._players = players = list(getattr(env, "possible_agents", ()))
        player_spaces = [
            (env.observation_space(player), env.action_space(player)) for player in players
        ]
        if (
            len(players) != 2
            or player_spaces[0] != player_spaces[1]
            or not isinstance(player_spaces[0][1], spaces.Discrete)
        ):
            raise UsageError(
                f"{env} is turn-based (AEC), so it needs two possible_agents with the same spaces "
                "and Discrete actions; for simultaneous-move agents, return its parallel_env"
            )
        self.spec = Spec(
            observation_space=player_spaces[0][0], action_space=player_spaces[0][1], players=2
        )

    def reset(self, seed: int) -> TimeStep:
        self.env.reset(seed=seed)
        return self.make_time_step(is_first=True)

    def step(self, action: object) -> TimeStep:
        previous_player = self.env.agent_selection
        self.env.step(action)
        return self.make_time_step(previous_player=previous_player)

    def make_time_step(
        self, *, is_first: bool = False, previous_player: Hashable = None
    ) -> TimeStep:
        """Returns the time step of the player to move. With `is_first`, the rewards are zero."""
        env, action_codec = self.env, self.spec.actions
        current_player, rewards = env.agent_selection, {} if is_first else env.rewards
        terminated = any(env.terminations.values())
        truncated = not terminated and any(env.truncations.values())
        if truncated and current_player == previous_player:
            # The value is bootstrapped from this state, for the player who would move next.
            current_player = self._players[1 - self._players.index(previous_player)]
        self.raw_observation, info = env.observe(current_player), env.infos.get(current_player, {})
        mask = get_observation_mask(self.raw_observation)
        mask = None if terminated else info.get(MASK_KEY) if mask is None else mask
        if mask is not None and not (truncated or any(mask)):
            raise UsageError(
                f"{env} has no legal move for {current_player} before the end of the game; end the "
                "game in that state, or add a pass move"
            )
        observation_codec = self.spec.observations
        encode = (
            observation_codec.encode_terminal
            if terminated
            else observation_codec.encode_observation
        )
        return TimeStep(
            encode(self.raw_observation),
            action_codec.encode_mask(mask, is_final=truncated),
            self._players.index(current_player),
            tuple(
                convert_to_float(rewards.get(player, 0), f"{player}'s reward")
                for player in self._players
            ),
            terminated,
            truncated,
            extract_info_values(info, self._info_keys),
        )
