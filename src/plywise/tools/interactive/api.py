"""An interactive game in the terminal against a tree search policy."""

import dataclasses
import sys
import textwrap
from typing import Any, Literal

import numpy as np
from rich.console import Console
from rich.text import Text

from plywise.config.run_options import pop_user_code_options
from plywise.core.errors import UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.prng import Stream, derive_seed
from plywise.core.types import OptionValues
from plywise.envs.registry import EnvSource
from plywise.evaluation.api import open_evaluator, resolve_evaluation_env
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.opponents import PlayerInput, make_policy_player
from plywise.evaluation.results import EvaluationOptions
from plywise.inference.policy import Policy, load
from plywise.storage.run_directory import RunPath
from plywise.tools.interactive.notation import (
    ChessNotation,
    EnvSnapshot,
    GridNotation,
    make_notation,
)
from plywise.tools.interactive.options import PlayOptions
from plywise.tools.video.env_renderers import make_renderer
from plywise.tools.video.search_trace import TracingPolicy, TreeTrace

HELP = """Type a move, or one of these:
  moves  lists the legal moves
  hint   shows what the agent would play for you
  undo   reverts your last move and the agent's reply
  quit   exits the game"""
COMMAND_ALIASES = {"m": "moves", "u": "undo", "q": "quit", "exit": "quit", "h": "help", "?": "help"}
MAX_CANDIDATES, MAX_VARIATION_LENGTH, MAX_LISTED_MOVES = 4, 8, 12
SYMBOL_STYLES = {"X": "bold red", "O": "bold blue", r"\.": "dim"}

type GameResult = Literal["won", "lost", "drawn", "unfinished"]
RESULTS_BY_SIGN: tuple[GameResult, ...] = ("drawn", "won", "lost")


@dataclasses.dataclass(frozen=True)
class PlayResult:
    result: GameResult
    """The result for the user."""
    seat: str
    """The user's player order: "first" or "second"."""
    moves: list[str]
    """The move names of both players in order, excluding undone moves."""


def _normalise_input(text: str) -> str:
    return "".join(text.casefold().split())


class InteractiveGame:
    """The input loop and state of one game between the user and `policy`."""

    def __init__(self, evaluator: Evaluator, policy: Policy, options: PlayOptions):
        self._vector_env, self._options = evaluator.vector_env, options
        self._notation, self._tracing_policy = (
            make_notation(evaluator.env_factory),
            TracingPolicy(policy),
        )
        self._player = make_policy_player(self._tracing_policy, evaluator.search_bridge)
        self._renderer = make_renderer(evaluator, {}, modes=("ansi",))
        self._can_replay = options.simulator or evaluator.env_factory.is_simulator
        self._user_order = int(options.seat == "second")
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._print = self._console.print
        self._reset_game()

    def _reset_game(self) -> None:
        self._time_step = self._vector_env.reset(
            [derive_seed(self._options.seed, Stream.EVALUATION_EPISODES, 0)]
        )
        self._first_player, self._user_return = int(self._time_step.player[0]), 0.0
        self._history: list[tuple[int, str, bool]] = []
        """Per move: the action, its name, and whether the user played it."""

    @property
    def _snapshot(self) -> EnvSnapshot:
        return EnvSnapshot.from_batch(
            self._time_step, self._vector_env.get_states(), self._first_player
        )

    @property
    def _is_game_over(self) -> bool:
        return bool(self._time_step.terminated[0] or self._time_step.truncated[0])

    def _apply_move(self, action: int) -> None:
        snapshot = self._snapshot
        name = self._notation.format_action(snapshot, action)
        self._history.append((action, name, snapshot.player_order == self._user_order))
        self._time_step = self._vector_env.step(np.array([action], np.int32))
        self._user_return += float(
            self._time_step.rewards[0, self._first_player ^ self._user_order]
        )

    def _print_board(self) -> None:
        frame = (
            None
            if isinstance(self._notation, GridNotation)
            else self._renderer.render_frame(self._snapshot)
        )
        text = frame if isinstance(frame, str) else self._notation.format_state(self._snapshot)
        board = Text.assemble("\n", Text.from_ansi(text.strip("\n")), "\n")
        if isinstance(self._notation, ChessNotation):
            board.highlight_regex("[A-Z]", SYMBOL_STYLES["X"])
        elif isinstance(self._notation, GridNotation):
            for pattern, style in SYMBOL_STYLES.items():
                board.highlight_regex(pattern, style)
        self._print(board)

    def _run_search(self) -> TreeTrace:
        """Runs the agent's search from the current state, and returns its trace."""
        player_input = PlayerInput(
            self._time_step,
            np.ones(1, bool),
            self._vector_env.get_states(),
            "during interactive play",
        )
        with self._console.status("searching"):
            self._player(None, player_input, np.random.default_rng(0))
        trace = self._tracing_policy.get_last_trace()
        assert isinstance(trace, TreeTrace)
        return trace

    def _print_search_summary(self, tree: TreeTrace, player_name: str) -> None:
        """Prints the best root actions of `tree` and its principal variation."""
        snapshot, root_actions = self._snapshot, tree.root_actions[:MAX_CANDIDATES]
        names = [
            self._notation.format_action(snapshot, root_action.action)
            for root_action in root_actions
        ]
        width = max(map(len, ["move", *names]))
        self._print(f"  {'move':{width}}  prior  visits  value for {player_name}", style="dim")
        for name, (_, prior, visits, value) in zip(names, root_actions, strict=True):
            value_text = "" if value is None else f"{value:+.2f}"
            self._print(f"  {name:{width}}  {prior:5.0%}  {visits:6}  {value_text}", style="dim")
        variation = self._notation.format_action_sequence(
            snapshot, tree.principal_actions[:MAX_VARIATION_LENGTH]
        )
        if len(variation) > 1:
            model_note = (
                ""
                if self._tracing_policy.agent.options.requirements.simulator_access == "in_act"
                else " (in the learned model)"
            )
            self._print(f"  principal variation{model_note}: {', '.join(variation)}", style="dim")

    def _play_agent_move(self) -> None:
        tree = self._run_search()
        action = int(tree.root_actions[0].action)
        self._print(f"The agent plays {self._notation.format_action(self._snapshot, action)}.")
        if self._options.thoughts:
            self._print_search_summary(tree, "the agent")
        self._apply_move(action)

    def _get_legal_moves(self) -> dict[str, int]:
        """Returns the legal actions by move name."""
        snapshot, legal_moves = self._snapshot, dict[str, int]()
        for action in np.flatnonzero(snapshot.time_step.action_mask).tolist():
            name = self._notation.format_action(snapshot, action).strip()
            if legal_moves.setdefault(name, action) != action or not name:
                raise UsageError(
                    f"move_name must give each legal move a unique, non-empty name, got {name!r} "
                    f"for move {action}"
                )
        return legal_moves

    def _read_input(self, prompt: str) -> str | None:
        """Returns one stripped line of standard input, or None at end of file."""
        try:
            line = input(prompt)
        except UnicodeDecodeError:
            line = "\N{REPLACEMENT CHARACTER}"
        except (EOFError, KeyboardInterrupt) as error:
            self._print()
            if isinstance(error, KeyboardInterrupt):
                raise
            return None
        text = line.encode(errors="replace").decode().removeprefix("\ufeff").strip()
        if not sys.stdin.isatty():
            self._print(text)
        return text

    def _undo_move(self) -> bool:
        """Replays the game up to the user's last move. Returns whether a move was undone."""
        user_move_indices = [
            index for index, (*_, is_user_move) in enumerate(self._history) if is_user_move
        ]
        if not self._can_replay:
            self._print("undo replays the game, which requires --simulator.")
        elif not user_move_indices:
            self._print("You have no move to undo.")
        else:
            history = self._history
            self._reset_game()
            for action, *_ in history[: user_move_indices[-1]]:
                self._apply_move(action)
            self._print(f"Undid {history[user_move_indices[-1]][1]}.")
        return bool(self._can_replay and user_move_indices)

    def _prompt_for_move(self) -> bool:
        """Handles commands until the state changes. Returns False if the user quits."""
        legal_moves = self._get_legal_moves()
        legal_moves_text = textwrap.fill(f"Legal: {', '.join(legal_moves)}", self._console.width)
        has_few_moves = len(legal_moves) <= MAX_LISTED_MOVES
        prompt_suffix = (
            f" ({', '.join(legal_moves)})"
            if has_few_moves and not isinstance(self._notation, GridNotation)
            else ""
        )
        while (text := self._read_input(f"Your move{prompt_suffix}: ")) is not None:
            normalised_text = _normalise_input(text)
            matching_moves = (
                [text]
                if text in legal_moves
                else [name for name in legal_moves if _normalise_input(name) == normalised_text]
            )
            if len(matching_moves) == 1:
                self._apply_move(legal_moves[matching_moves[0]])
                return True
            match COMMAND_ALIASES.get(normalised_text, normalised_text):
                case "quit":
                    break
                case "undo":
                    if self._undo_move():
                        return True
                case "hint":
                    self._print_search_summary(self._run_search(), "you")
                case "moves":
                    self._print(legal_moves_text)
                case "help" | "":
                    self._print(HELP)
                case _:
                    error_message = self._notation.describe_illegal_move(self._snapshot, text)
                    self._print(
                        f"{error_message}. "
                        f"{legal_moves_text if has_few_moves else 'Type moves for a list'}."
                    )
        return False

    def _advance_game(self) -> bool:
        """Plays one turn, or handles the end of the game. Returns whether to continue."""
        if self._is_game_over:
            self._print_board()
            self._print(
                f"{('A draw', 'You win', 'The agent wins')[int(np.sign(self._user_return))]}."
            )
            if not (self._can_replay and sys.stdin.isatty()):
                return False
            text = _normalise_input(self._read_input("Type undo, or press Enter to exit: ") or "")
            return COMMAND_ALIASES.get(text, text) == "undo" and self._undo_move()
        if self._snapshot.player_order != self._user_order:
            self._play_agent_move()
            return True
        self._print_board()
        return self._prompt_for_move()

    def run_game(self) -> PlayResult:
        """Plays until the game ends or the user quits."""
        player_label = f" as {self._notation.player_labels[self._user_order]}" * isinstance(
            self._notation, GridNotation
        )
        simulations = self._tracing_policy.agent.options.to_dict()["simulations"]
        self._print(
            f"You move {self._options.seat}{player_label}. The agent runs {simulations:,} "
            "simulations per move.\nType a move, or moves, hint, undo or quit."
        )
        while self._advance_game():
            pass
        result = RESULTS_BY_SIGN[int(np.sign(self._user_return))]
        moves = [name for _, name, _ in self._history]
        return PlayResult(result if self._is_game_over else "unfinished", self._options.seat, moves)


@apply_jax_settings
def play(
    run: RunPath,
    *,
    latest: bool = False,
    env: EnvSource | None = None,
    env_kwargs: OptionValues | str | None = None,
    **options: Any,
) -> PlayResult:
    """Plays one game against the policy of `run`, reading moves from standard input.

    `options` are the fields of `PlayOptions`.
    """
    user_code = pop_user_code_options(options)
    play_options = PlayOptions(**options)
    policy = load(run, "latest" if latest else "best", **user_code)
    if policy.spec.players != 2:
        raise UsageError(
            f"{run} was not trained on a two-player turn-based game, which play requires; use "
            "`plywise watch` to view its policy"
        )
    if not TracingPolicy.supports_policy(policy, plan=True):
        raise UsageError(f"{run} is not a muzero or alphazero run; play requires their tree search")
    env, env_kwargs = resolve_evaluation_env(run, env, env_kwargs)
    evaluation_options = EvaluationOptions(
        episodes=1,
        plan=policy.agent.options.requirements.simulator_access == "in_act",
        simulations=play_options.simulations,
    )
    with open_evaluator(policy, env, env_kwargs, None, evaluation_options) as (evaluator, player):
        return InteractiveGame(evaluator, player, play_options).run_game()
