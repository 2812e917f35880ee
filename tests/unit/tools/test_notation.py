"""Board text and action names of pgx games."""

import jax
import numpy as np
import pytest

from plywise.core.timestep import TimeStep
from plywise.envs.factory import EnvFactory
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.tools.interactive.notation import EnvSnapshot, make_notation


@pytest.mark.parametrize(
    ("game", "moves", "board_rows"),
    [
        ("tic_tac_toe", "b1 a3 c2", ["abc", "1.X.", "2..X", "3O.."]),
        ("connect_four", "1 2 2", ["1234567", *["......."] * 4, ".X.....", "XO....."]),
    ],
)
def test_move_names_match_board_coordinates(game, moves, board_rows, monkeypatch):
    monkeypatch.setattr(EnvFactory, "_detect_game_properties", lambda self: None)
    with EnvFactory(f"pgx/{game}", {}) as envs:
        notation, vector_env = make_notation(envs), JaxVectorEnv(envs.first_env)
    first_player = (time_step := vector_env.reset([1])).player[0]
    for name in moves.split():
        game_state = EnvSnapshot.from_batch(time_step, None, first_player)
        legal_actions = {
            notation.format_action(game_state, n): n for n in np.flatnonzero(time_step.action_mask)
        }
        time_step = vector_env.step(np.int32([legal_actions[name]]), np.ones(1, bool))
    assert (
        notation.format_state(EnvSnapshot.from_batch(time_step, None, first_player))
        .replace(" ", "")
        .split()
        == board_rows
    )


@pytest.mark.slow
def test_chess_board_is_unflipped_for_black(monkeypatch):
    monkeypatch.setattr(EnvFactory, "_detect_game_properties", lambda self: None)
    with jax.numpy_rank_promotion("allow"), EnvFactory("pgx/gardner_chess", {}) as envs:
        notation = make_notation(envs)
    observation = np.zeros((5, 5, 115), np.float32)
    # pgx puts the current player at the bottom: here its king, with an opposing pawn top left.
    observation[4, 4, 5] = observation[1, 0, 6] = 1
    game_state = EnvSnapshot(TimeStep(observation.ravel(), *[None] * 5), None, 1)
    board_rows = notation.format_state(game_state).replace(" ", "").split()
    assert board_rows == ["abcde", "5....k", "4.....", "3.....", "2P....", "1....."]
    # Each square has 49 action labels; squares are ordered by file, then by rank.
    names = [
        {notation.format_action(game_state._replace(player_order=n), 49 + x) for x in range(49)}
        for n in (0, 1)
    ]
    assert ("a2a3" in names[0], "a4a3" in names[1], "a2a3" in names[1]) == (True, True, False)
