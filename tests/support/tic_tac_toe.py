"""A reference implementation of tic-tac-toe, with minimax values and an exhaustive policy audit.

A board is a tuple of 9 cells: 1 for the player to move, -1 for the opponent and 0 if empty.
"""

from functools import cache

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
EMPTY_BOARD = (0,) * 9


def is_lost(board):
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


def get_legal_moves(board):
    return [] if is_lost(board) else [cell for cell in range(9) if not board[cell]]


def apply_move(board, move):
    return tuple(-1 if cell == move else -mark for cell, mark in enumerate(board))


@cache
def compute_value(board):
    """Returns the minimax value of `board` for the player to move."""
    values = (-compute_value(apply_move(board, move)) for move in get_legal_moves(board))
    return max(values, default=-int(is_lost(board)))


def encode_board(board):
    """Returns the observation and the action mask of `board`."""
    grid = np.reshape(board, (3, 3))
    return np.stack([grid == 1, grid == -1], axis=-1), grid.ravel() == 0


def list_boards():
    """Returns every reachable non-terminal board."""
    boards, frontier = [], {EMPTY_BOARD}
    while frontier := {board for board in frontier if get_legal_moves(board)}:
        boards += sorted(frontier)
        frontier = {
            apply_move(board, move) for board in frontier for move in get_legal_moves(board)
        }
    return boards


def audit_policy(select_move):
    """Plays `select_move(observation, mask)` against every sequence of legal opponent moves.

    Returns [games lost, games played] as `first` and as `second` player, and the number of
    `errors`, or suboptimal moves, over all non-terminal `positions`.
    """
    policy_moves = {board: select_move(*encode_board(board)) for board in list_boards()}

    def count_games(board, is_policy_turn):
        if not get_legal_moves(board):
            return np.array([is_policy_turn and is_lost(board), 1])
        moves = [policy_moves[board]] if is_policy_turn else get_legal_moves(board)
        return sum(count_games(apply_move(board, move), not is_policy_turn) for move in moves)

    return {
        "first": count_games(EMPTY_BOARD, True).tolist(),
        "second": count_games(EMPTY_BOARD, False).tolist(),
        "errors": sum(
            -compute_value(apply_move(board, move)) != compute_value(board)
            for board, move in policy_moves.items()
        ),
        "positions": len(policy_moves),
    }
