"""The minimax solver, checked against a reference implementation of tic-tac-toe."""

import numpy as np
import pytest
import tic_tac_toe as rules
from probe_games import Nim

from plywise import UsageError
from plywise.core.timestep import TimeStep
from plywise.envs.factory import EnvFactory
from plywise.envs.games.minimax_solver import BATCH_SIZE, MinimaxSolution
from plywise.envs.host_vector_env import stack_time_steps


def test_solver_matches_minimax_in_every_state():
    with EnvFactory("pgx/tic_tac_toe", {}) as envs:
        solution = MinimaxSolution(envs.make_simulator(BATCH_SIZE))
    boards = rules.list_boards()
    observations, masks = map(np.array, zip(*map(rules.encode_board, boards), strict=True))
    all_false = np.zeros(len(boards), bool)
    time_step = TimeStep(
        np.float32(observations).reshape(-1, 18), masks, None, None, all_false, all_false
    )
    for board, optimal_mask in zip(
        boards, solution.get_optimal_moves(time_step, ~all_false), strict=True
    ):
        optimal_moves = [
            move
            for move in rules.get_legal_moves(board)
            if -rules.compute_value(rules.apply_move(board, move)) == rules.compute_value(board)
        ]
        assert np.flatnonzero(optimal_mask).tolist() == optimal_moves


def test_solver_rejects_a_large_game():
    with EnvFactory("pgx/connect_four", {}) as envs, pytest.raises(UsageError, match="too large"):
        MinimaxSolution(envs.make_simulator(BATCH_SIZE), max_moves=2000)


def test_tic_tac_toe_audit_distinguishes_optimal_from_suboptimal_play():
    def select_optimal_move(observation, mask):
        board = tuple(np.int_(observation[..., 0]).ravel() - observation[..., 1].ravel())
        return min(
            rules.get_legal_moves(board),
            key=lambda move: rules.compute_value(rules.apply_move(board, move)),
        )

    optimal_audit, suboptimal_audit = (
        rules.audit_policy(select_optimal_move),
        rules.audit_policy(lambda _, mask: mask.argmax()),
    )
    assert (optimal_audit["first"][0], optimal_audit["second"][0], optimal_audit["errors"]) == (
        0,
        0,
        0,
    )
    assert optimal_audit["positions"] == 4520
    assert (
        min(suboptimal_audit["first"][0], suboptimal_audit["second"][0], suboptimal_audit["errors"])
        > 0
    )


def test_solver_visits_each_state_once_and_scores_repetition_as_a_draw():
    class PassMoveGame(Nim):
        num_actions = 3

        def legal_moves(self, state):
            return [*super().legal_moves(state), 2]

        def play(self, state, move):
            return state if move == 2 else [state[0] - move - 1]

    with EnvFactory(PassMoveGame, {}) as envs:
        simulator = envs.make_simulator(1)
        time_steps = stack_time_steps([simulator.make_output([stones], 0)[1] for stones in (2, 3)])
        optimal_mask = MinimaxSolution(simulator, max_moves=14).get_optimal_moves(
            time_steps, np.ones(2, bool)
        )
    assert optimal_mask.tolist() == [[False, True, False], [False, False, True]]
