"""`plywise play`, with piped standard input."""

import io
import json
from typing import ClassVar

import pytest
from policy_factories import make_untrained_run, read_directory_contents
from probe_games import Nim

import plywise
from plywise.cli.main import main

SMALL_OPTIONS = {"hidden_sizes": [8], "simulations": 64}


class NimWithNotation(Nim):
    def board_text(self, state):
        return f"[bold]{'o' * state[0]}[/bold]"

    def move_name(self, state, move):
        return f"Leave {state[0] - move - 1}"


@pytest.fixture(scope="module")
def nim_run(tmp_path_factory):
    return make_untrained_run(tmp_path_factory.mktemp("nim"), "alphazero", Nim, **SMALL_OPTIONS)


@pytest.fixture
def set_stdin(monkeypatch):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def test_custom_notation_is_used_and_invalid_input_does_not_end_the_game(
    nim_run, set_stdin, capsys
):
    initial_contents = read_directory_contents(nim_run)
    set_stdin(
        "\ufeffundo\r\nleave 2\r\n\r\nhint\r\nLeave 4\r\nundo\r\n LEAVE3 \r\nmoves\r\nleave 0\r\n"
    )
    game, output = plywise.play(nim_run, env=NimWithNotation), capsys.readouterr().out
    assert (game.result, game.moves[::2], len(game.moves)) == ("won", ["Leave 3", "Leave 0"], 3)
    for expected_text in (
        "[bold]ooooo[/bold]",
        "You have no move to undo",
        "'leave 2' is not a legal move here. Legal: Leave 4, Leave 3.",
        "value for you\n  Leave 3",
        "The agent plays Leave 3.",
        "Undid Leave 4.",
        "You win.",
    ):
        assert expected_text in output
    assert read_directory_contents(nim_run) == initial_contents


def test_agent_wins_as_first_player_with_default_notation(nim_run, set_stdin, capsys):
    set_stdin("0\n")
    game = plywise.play(nim_run, env=Nim, seat="second", simulations=80, thoughts=False)
    output = capsys.readouterr().out
    assert (game.result, game.moves) == ("lost", ["1", "0", "1"])
    assert ("runs 80 simulations" in output, "[3]" in output, "prior" in output) == (
        True,
        True,
        False,
    )


def test_eof_quit_and_interrupt_leave_the_game_unfinished(nim_run, set_stdin, capsys, monkeypatch):
    command = ["play", str(nim_run), "--env", f"{__file__}:NimWithNotation", "--json"]
    for text in ("", "quit\nleave 3\n"):
        set_stdin(text)
        assert main(command) == 0
        result = json.loads(capsys.readouterr().out)
        assert result == {"result": "unfinished", "seat": "first", "moves": []}

    def raise_interrupt(prompt):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", raise_interrupt)
    assert main(command) == 130


def test_invalid_notation_and_single_agent_runs_are_rejected(nim_run, set_stdin):
    class DuplicateNamesGame(Nim):
        def move_name(self, state, move):
            return "take"

    class NoBoardTextGame(Nim):
        def board_text(self, state):
            print(state)

    for env, message in (
        (DuplicateNamesGame, "a unique, non-empty name"),
        (NoBoardTextGame, "must return a string"),
    ):
        with pytest.raises(plywise.UsageError, match=message):
            plywise.play(nim_run, env=env)
    with pytest.raises(plywise.UsageError, match="not trained on a two-player turn-based game"):
        plywise.play(make_untrained_run("cartpole", "muzero", "CartPole-v1"))


def test_non_simulator_game_is_neither_replayed_nor_cloned(set_stdin, capsys):
    make_env = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env
    run = make_untrained_run(
        "run", "muzero", make_env, hidden_sizes=[8], latent_size=4, simulations=2
    )
    set_stdin("b1\nb1\nundo\n")
    assert len(plywise.play(run, env=make_env).moves) == 2
    output = capsys.readouterr().out
    assert ("b1 is occupied" in output, "requires --simulator" in output) == (True, True)
    assert output.split("\n 1  ")[-1][2] == "X"
    with pytest.raises(plywise.UsageError, match="--simulator"):
        plywise.watch(run, "a.gif", env=make_env, opponent="perfect")


def test_custom_pettingzoo_game_renders_its_own_text_during_search(set_stdin, capsys):
    class CustomTicTacToe(pytest.importorskip("pettingzoo.classic.tictactoe_v3").raw_env):
        metadata: ClassVar = {"render_modes": ["ansi"], "name": "mine"}

        def render(self):
            return "".join(map(str, self.board.squares))

    run = make_untrained_run(
        "run", "alphazero", CustomTicTacToe, hidden_sizes=[8], latent_size=4, simulations=2
    )
    set_stdin("4\n")
    agent_move = int(plywise.play(run, env=CustomTicTacToe).moves[1])
    board = "".join("1" if cell == 4 else "2" if cell == agent_move else "0" for cell in range(9))
    assert f"\n{board}\n" in capsys.readouterr().out
