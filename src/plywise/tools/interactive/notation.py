"""Text representations of game states, and names of actions."""

import importlib
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.core.types import NumpyOrJaxArray
from plywise.envs.factory import EnvFactory
from plywise.envs.games.game import Game

PLAYER_SYMBOLS, EMPTY_CELL, COLUMN_LETTERS = "XO", ".", string.ascii_lowercase

type EncodedAction = int | NumpyOrJaxArray


class EnvSnapshot(NamedTuple):
    """The state of one environment instance at one step."""

    time_step: TimeStep
    """The current time step, without a batch axis."""
    simulator_states: PyTree
    """The simulator state as a batch of one, or None if unavailable."""
    player_order: int
    """0 if the first player is to move, otherwise 1."""

    @classmethod
    def from_batch(
        cls, time_step: TimeStep, simulator_states: PyTree, first_player: int
    ) -> EnvSnapshot:
        """Returns the snapshot of the first instance in the batched `time_step`."""
        instance_time_step = TimeStep(*(None if field is None else field[0] for field in time_step))
        return cls(
            instance_time_step, simulator_states, int(instance_time_step.player != first_player)
        )


class Notation:
    """The fallback for any environment: formats observations and actions as plain values."""

    player_labels = ("first", "second")

    def __init__(self, spec: Spec, action_names: Sequence[str] | None = None):
        self.spec, self._action_names = spec, action_names

    def decode_observation(self, snapshot: EnvSnapshot) -> PyTree:
        observation = self.spec.observations.decode_row(snapshot.time_step.observation)
        return (
            observation.get("observation", observation)
            if isinstance(observation, dict)
            else observation
        )

    def format_state(self, snapshot: EnvSnapshot) -> str:
        observation = self.decode_observation(snapshot)
        if np.ndim(observation) != 3:
            with np.printoptions(precision=3, suppress=True):
                return str(observation)
        # A constant plane encodes global game state, not the contents of a square.
        pieces = (observation != 0) & (observation != observation[:1, :1]).any((0, 1))
        cells = np.where(pieces.any(-1), pieces.argmax(-1).astype(str), EMPTY_CELL)
        rows = ("".join(cell.rjust(4) for cell in row) for row in cells)
        return "\n".join(["First active plane per square, from the current player's view:", *rows])

    def format_action(self, snapshot: EnvSnapshot, action: EncodedAction) -> str:
        if self._action_names:
            return self._action_names[int(action)]
        return format_raw_action(self.spec.actions.decode_actions(np.asarray(action)[None])[0])

    def format_action_sequence(
        self, snapshot: EnvSnapshot, actions: Sequence[EncodedAction]
    ) -> list[str]:
        """Returns the names of consecutive `actions`, with the players alternating."""
        snapshots = (
            snapshot._replace(player_order=(snapshot.player_order + index) % 2)
            for index in range(len(actions))
        )
        return list(map(self.format_action, snapshots, actions, strict=True))

    def describe_illegal_move(self, snapshot: EnvSnapshot, move_name: str) -> str:
        """Returns the error message for `move_name`, which matches no legal move."""
        return f"{move_name[:40]!r} is not a legal move here"


def format_raw_action(raw_action: PyTree) -> str:
    """Formats `raw_action`, an element of the environment's action space."""
    if isinstance(raw_action, dict):
        return ", ".join(f"{key} {format_raw_action(part)}" for key, part in raw_action.items())
    if isinstance(raw_action, tuple):
        return ", ".join(map(format_raw_action, raw_action))
    return " ".join(f"{x:+.2f}" if x.dtype.kind == "f" else str(x) for x in np.ravel(raw_action))


class GameNotation(Notation):
    """Delegates to the `board_text` and `move_name` hooks of a `plywise.Game`."""

    def __init__(self, spec: Spec, game: Game):
        super().__init__(spec)
        self._game = game

    def _call_string_hook(self, method: str, *arguments: object) -> str:
        if not isinstance(text := getattr(self._game, method)(*arguments), str):
            raise UsageError(
                f"{type(self._game).__name__}.{method} must return a string, got {text!r:.200}"
            )
        return text

    def format_state(self, snapshot: EnvSnapshot) -> str:
        return self._call_string_hook("board_text", snapshot.simulator_states[0][0])

    def format_action(self, snapshot: EnvSnapshot, action: EncodedAction) -> str:
        return self._call_string_hook("move_name", snapshot.simulator_states[0][0], int(action))

    def format_action_sequence(
        self, snapshot: EnvSnapshot, actions: Sequence[EncodedAction]
    ) -> list[str]:
        """Returns the names of `actions` up to the first illegal one.

        A search in a learned model may contain illegal moves.
        """
        game, state, names = self._game, snapshot.simulator_states[0][0], []
        for move in map(int, actions):
            if game.outcome(state) is not None or move not in game.legal_moves(state):
                break
            names.append(self._call_string_hook("move_name", state, move))
            state = game.play(state, move)
        return names


class GridNotation(Notation):
    """Stone placement games. Plane 0 holds the current player's stones, plane 1 the opponent's."""

    player_labels = (PLAYER_SYMBOLS[0], PLAYER_SYMBOLS[1])
    row_offset = 0
    """The horizontal offset of each successive row, in half squares."""

    def __init__(self, spec: Spec, extra_action_name: str = "pass"):
        """`extra_action_name` names the last action, which has no square."""
        super().__init__(spec)
        space: Any = spec.observation_space
        height, width, _ = space.shape or space["observation"].shape
        self.column_labels, self.row_labels = (
            list(COLUMN_LETTERS[:width]),
            [str(index + 1) for index in range(height)],
        )
        self._action_names = [
            *(column + row for row in self.row_labels for column in self.column_labels),
            extra_action_name,
        ]

    def get_cells(self, snapshot: EnvSnapshot) -> NDArray:
        """Returns the symbol on each square, [rows, columns]."""
        observation, player_order = self.decode_observation(snapshot), snapshot.player_order
        return np.select(
            [observation[..., 0] > 0, observation[..., 1] > 0],
            [PLAYER_SYMBOLS[player_order], PLAYER_SYMBOLS[~player_order]],
            EMPTY_CELL,
        )

    def get_target_square(self, snapshot: EnvSnapshot, action: int) -> tuple[int, int] | None:
        """Returns the (row, column) that `action` moves to, or None if it has no square."""
        row, column = divmod(action, len(self.column_labels))
        return (row, column) if row < len(self.row_labels) else None

    def format_state(self, snapshot: EnvSnapshot) -> str:
        rows = [
            ("", self.column_labels),
            *zip(self.row_labels, self.get_cells(snapshot), strict=True),
        ]
        return "\n".join(
            f"{' ' * index * self.row_offset}{label:>2}  {' '.join(cells)}"
            for index, (label, cells) in enumerate(rows)
        )

    def describe_illegal_move(self, snapshot: EnvSnapshot, move_name: str) -> str:
        occupancy = zip(
            self._action_names or (), self.get_cells(snapshot).ravel() != EMPTY_CELL, strict=False
        )
        return (
            f"{move_name} is occupied"
            if (move_name.lower(), True) in occupancy
            else super().describe_illegal_move(snapshot, move_name)
        )


class HexNotation(GridNotation):
    player_labels = ("X, top to bottom", "O, left to right")
    row_offset = 1


class ConnectFourNotation(GridNotation):
    """Actions are columns, and a stone occupies the lowest empty row."""

    def __init__(self, spec: Spec):
        super().__init__(spec)
        self._action_names = self.column_labels = [
            str(index + 1) for index in range(len(self.column_labels))
        ]
        self.row_labels = [""] * len(self.row_labels)

    def get_target_square(self, snapshot: EnvSnapshot, action: int) -> tuple[int, int] | None:
        return int((self.get_cells(snapshot)[:, action] == EMPTY_CELL).sum()) - 1, action

    def describe_illegal_move(self, snapshot: EnvSnapshot, move_name: str) -> str:
        if move_name in self.column_labels:
            return f"column {move_name} is full"
        return Notation.describe_illegal_move(self, snapshot, move_name)


class ChessNotation(GridNotation):
    """Undoes pgx's mirroring of the board and moves for black, whose pieces are lower case."""

    player_labels = ("white, in upper case", "black, in lower case")

    def __init__(self, spec: Spec, module: str):
        super().__init__(spec)
        self.row_labels.reverse()
        labels = np.arange(spec.actions.sizes[0], dtype=np.int32)
        decode_label = importlib.import_module(module).Action._from_label
        decode_labels = jax.vmap(
            lambda label: operator.attrgetter("from_", "to", "underpromotion")(decode_label(label))
        )
        self._source_squares, self._target_squares, self._underpromotions = jax.device_get(
            jax.jit(decode_labels)(labels)
        )

    def get_cells(self, snapshot: EnvSnapshot) -> NDArray:
        pieces = self.decode_observation(snapshot)[..., :12]
        letters = np.array(list("pnbrqkPNBRQK" if snapshot.player_order else "PNBRQKpnbrqk"))
        cells = np.where(pieces.any(-1), letters[pieces.argmax(-1)], EMPTY_CELL)
        return cells[::-1] if snapshot.player_order else cells

    def _to_coordinates(self, snapshot: EnvSnapshot, index: int | np.integer) -> tuple[int, int]:
        """Converts a pgx square `index`, relative to the current player, to (row, column)."""
        column, rank = divmod(int(index) % len(self.row_labels) ** 2, len(self.row_labels))
        return rank if snapshot.player_order else len(self.row_labels) - 1 - rank, column

    def get_target_square(self, snapshot: EnvSnapshot, action: int) -> tuple[int, int] | None:
        return self._to_coordinates(snapshot, self._target_squares[action])

    def format_action(self, snapshot: EnvSnapshot, action: EncodedAction) -> str:
        squares = (
            self._to_coordinates(snapshot, x[action])
            for x in (self._source_squares, self._target_squares)
        )
        promotion = ("r", "b", "n", "")[int(self._underpromotions[action])]
        return (
            "".join(self.column_labels[column] + self.row_labels[row] for row, column in squares)
            + promotion
        )

    describe_illegal_move = Notation.describe_illegal_move


def make_notation(env_factory: EnvFactory) -> Notation:
    """Returns the most specific notation for the environment of `env_factory`."""
    first_env: Any = env_factory.first_env
    spec, unwrapped_env = env_factory.spec, env_factory.unwrapped_env
    if isinstance(game := getattr(getattr(first_env, "rules", None), "game", None), Game):
        return GameNotation(spec, game)
    if spec.players == 1:
        get_meanings = (
            getattr(unwrapped_env, "get_action_meanings", None) if spec.actions.is_index else None
        )
        is_maze = type(unwrapped_env).__module__ == "plywise.envs.mazes.maze"
        action_names = (
            ("stay", "up", "down", "left", "right") if is_maze else get_meanings and get_meanings()
        )
        return Notation(spec, action_names)
    # Match on the class's module, because a custom game may reuse a name with a different
    # observation layout.
    match type(first_env.game if unwrapped_env is None else unwrapped_env).__module__.split("."):
        case ["pgx", "tic_tac_toe" | "othello" | "go"] | ["pettingzoo", "classic", "tictactoe", _]:
            return GridNotation(spec)
        case ["pgx", "connect_four"] | ["pettingzoo", "classic", "connect_four", _]:
            return ConnectFourNotation(spec)
        case ["pgx", "hex"]:
            return HexNotation(spec, "swap")
        case ["pgx", "chess"]:
            return ChessNotation(spec, "pgx._src.games.chess")
        case ["pgx", "gardner_chess"]:
            return ChessNotation(spec, "pgx.gardner_chess")
    return Notation(spec)
