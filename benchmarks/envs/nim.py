"""Nim: a move removes any number of stones from one heap, and taking the last stone wins."""

import plywise

HEAPS = (1, 3, 5, 7)
MOVES = [(heap, count) for heap, size in enumerate(HEAPS) for count in range(1, size + 1)]


class Nim(plywise.Game):
    num_actions = len(MOVES)

    def start(self, seed):
        return HEAPS

    def legal_moves(self, state):
        return [move for move, (heap, count) in enumerate(MOVES) if count <= state[heap]]

    def play(self, state, move):
        heap, count = MOVES[move]
        return tuple(size - count * (index == heap) for index, size in enumerate(state))

    def outcome(self, state):
        return None if any(state) else -1

    def observe(self, state):
        return [state[heap] >= count for heap, count in MOVES]
