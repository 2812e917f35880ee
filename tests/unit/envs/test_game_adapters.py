"""Game property detection and the PettingZoo AEC adapter."""

import jax
import pytest
from probe_envs import PgxNim

from plywise.envs.factory import EnvFactory


def test_late_stochasticity_in_a_long_game_is_detected():
    class LateStochasticGame(PgxNim):
        def _step(self, state, action, key):
            is_flipped = (state._step_count > 20) & jax.random.bernoulli(key, 0.1)
            return super()._step(state, action ^ is_flipped, key)

    with EnvFactory(LateStochasticGame, {"stones": 90}) as envs:
        assert not envs.spec.perfect_information


def test_truncated_pettingzoo_game_observes_as_the_next_player():
    module = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")

    class TruncatingGame(module.raw_env):
        def step(self, action):
            self.truncations = dict.fromkeys(self.agents, True)

    with EnvFactory(TruncatingGame, {}) as envs:
        envs.first_env.reset(0)
        assert envs.first_env.step(0).player == 1
