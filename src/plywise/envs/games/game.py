"""A two-player game written in plain Python."""

import abc
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from plywise.core.environment import SimulatorOutput
from plywise.core.errors import UsageError
from plywise.core.options import validate_option
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep, compute_checksum
from plywise.envs.adapters.gymnasium_env import convert_to_float


class Game[State](abc.ABC):
    """A deterministic, zero-sum game of perfect information for two alternating players.

    A state is any Python value. Observations and outcomes are from the perspective of the player to
    move.
    """

    num_actions: int
    """The number of actions. A move is an integer in [0, num_actions)."""

    @abc.abstractmethod
    def start(self, seed: int) -> State:
        """Returns the initial state, which may depend only on `seed`."""

    @abc.abstractmethod
    def legal_moves(self, state: State) -> Iterable[int]:
        """Returns the legal moves: at least one unless the game is over, so passing is a move."""

    @abc.abstractmethod
    def play(self, state: State, move: int) -> State:
        """Returns the state after `move`, with the other player to move, leaving `state` as is."""

    @abc.abstractmethod
    def outcome(self, state: State) -> float | None:
        """Returns 1, -1 or 0 if the player to move has won, lost or drawn; None until the end."""

    @abc.abstractmethod
    def observe(self, state: State) -> ArrayLike:
        """Returns the complete `state` as a numeric array of fixed shape."""

    def board_text(self, state: State) -> str:
        """Returns `state` as the text that `plywise play` and `plywise watch` display."""
        return str(state)

    def move_name(self, state: State, move: int) -> str:
        """Returns the text that a human player types for the legal `move`."""
        return str(move)


class GameSimulator[State]:
    """A `Simulator` that validates a `Game`. Its state is (game state, player to move)."""

    def __init__(self, game: Game[State]):
        self.game, self._name = game, type(game).__name__
        action_count = getattr(game, "num_actions", None)
        self._action_count = validate_option(f"{self._name}.num_actions", action_count, int, low=1)
        observation = game.observe(initial_state := game.start(0))
        try:
            shape = np.asarray_chkfinite(observation, np.float32).shape
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self._name}.observe must return finite values of a fixed shape, got "
                f"{observation!r:.200}"
            ) from error
        self.spec = Spec(
            observation_space=spaces.Box(-np.inf, np.inf, shape, np.float32),
            action_space=spaces.Discrete(self._action_count),
            players=2,
        )
        if not np.array_equal(observation, game.observe(initial_state)):
            raise UsageError(
                f"{self._name}.observe must always return the same observation for the same state"
            )
        self._encode = self.spec.observations.encode_observation

    def start_episode(self, seed: int) -> SimulatorOutput:
        output = self.make_output(self.game.start(seed), 0)
        if output[1].terminated:
            raise UsageError(
                f"{self._name}.outcome reports that the game is over in its initial state; it must "
                "return None until the game ends"
            )
        return output

    def make_output(self, state: State, player: int) -> SimulatorOutput:
        """Returns the simulator output for the game's `state`, with `player` to move."""
        outcome, rewards = self.game.outcome(state), (0.0, 0.0)
        if isinstance(outcome, bool | np.bool_):
            raise UsageError(f"{self._name}.outcome must be None or a number, got {outcome}")
        if terminated := outcome is not None:
            outcome = convert_to_float(outcome, f"{self._name}.outcome", "None or a number")
            if not math.isfinite(outcome):
                raise UsageError(f"{self._name}.outcome must be None or finite, got {outcome}")
            rewards = (-outcome, outcome) if player else (outcome, -outcome)
        mask = self.spec.actions.all_legal_mask if terminated else self._make_action_mask(state)
        encode = self.spec.observations.encode_terminal if terminated else self._encode
        observation = encode(self.game.observe(state))
        return (state, player), TimeStep(observation, mask, player, rewards, terminated, False)

    def _make_action_mask(self, state: State) -> np.ndarray:
        raw_moves: Any = self.game.legal_moves(state)
        raw_moves = list(raw_moves) if isinstance(raw_moves, Iterable) else raw_moves
        mask = np.zeros(self._action_count, bool)
        try:
            moves = list(map(operator.index, raw_moves))
        except TypeError:
            moves = [-1]
        if not moves:
            raise UsageError(
                f"{self._name}.legal_moves returned no move for {state!r:.200}, which outcome "
                "reports as non-terminal; end the game in that state, or add a pass move"
            )
        # A mask of booleans, or of ones and zeros, would be misread as the moves 0 and 1.
        is_mask = type(raw_moves[0]) is bool if moves[0] >= 0 else False
        if (
            is_mask
            or min(moves) < 0
            or max(moves) >= self._action_count
            or len({*moves}) < len(moves)
        ):
            raise UsageError(
                f"{self._name}.legal_moves must return distinct integers from 0 to "
                f"{self._action_count - 1}, got {raw_moves!r:.200}"
            )
        mask[moves] = True
        return mask

    def simulate_steps(
        self, states: Sequence[tuple[State, int]], actions: Sequence[int]
    ) -> list[SimulatorOutput]:
        return [
            self.make_output(self.game.play(state, action), 1 - player)
            for (state, player), action in zip(states, actions, strict=True)
        ]

    def step_and_validate(self, output: SimulatorOutput, action: int) -> SimulatorOutput:
        """Plays `action`, and verifies that `play` is deterministic and does not mutate its state.

        Use for the moves of an episode; a search calls `simulate_steps` instead.
        """
        state, player = output[0]
        next_state = self.game.play(state, action)
        if (
            np.array(self.game.observe(state), np.float32).tobytes()
            != output[1].observation.tobytes()
        ):
            raise UsageError(
                f"{self._name}.play changed its state in place; it must return a new state and "
                "leave its argument unchanged, so copy it first"
            )
        if next_state is None:
            raise UsageError(f"{self._name}.play returned None; it must return the new state")
        next_output, (repeated_output,) = (
            self.make_output(next_state, 1 - player),
            self.simulate_steps([output[0]], [action]),
        )
        if compute_checksum(next_output[1]) != compute_checksum(repeated_output[1]):
            raise UsageError(
                f"{self._name}.play returned different results for the same state and move: the "
                "game is stochastic, which these searches do not support, or changes its state in "
                "place"
            )
        return next_output

    def get_raw_observation(self, output: SimulatorOutput) -> ArrayLike:
        return self.game.observe(output[0][0])
