"""Two-player games in plain Python: one valid game, and variants that violate the contract."""

import random

import numpy as np

import plywise


class Nim(plywise.Game):
    """Players remove 1 or 2 stones; removing the last wins. A multiple of 3 is a losing state."""

    num_actions = 2

    def __init__(self, stones=5):
        self.stones = stones

    def start(self, seed):
        return [self.stones]

    def legal_moves(self, state):
        return range(min(2, state[0]))

    def play(self, state, move):
        assert move in self.legal_moves(state)
        return [state[0] - move - 1]

    def outcome(self, state):
        return None if state[0] else -1

    def observe(self, state):
        return np.arange(self.stones + 1) == state[0]


class MutatingGame(Nim):
    def play(self, state, move):
        state[0] -= move + 1
        return state


class NoLegalMoveGame(Nim):
    def outcome(self, state):
        return None


class StochasticGame(Nim):
    def play(self, state, move):
        return [max(0, state[0] - random.choice([1, 2]))]


class MaskReturningGame(Nim):
    def legal_moves(self, state):
        return [True, state[0] > 1]


class BooleanOutcomeGame(Nim):
    def outcome(self, state):
        return not state[0]


class NoObservationGame(Nim):
    def observe(self, state):
        np.arange(3)


class HiddenStateGame(Nim):
    def start(self, seed):
        return [3 + seed % 3]

    def observe(self, state):
        return [state[0] > 2]
