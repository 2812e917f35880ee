"""Converts a state of the user's game into the root of a search, for `Policy.plan`."""

from typing import Any

import jax
import numpy as np

from plywise.core.environment import SimulatorOutput
from plywise.core.errors import UsageError
from plywise.core.optional_types import is_instance_of
from plywise.envs.adapters.pettingzoo_aec import AecEnvironment
from plywise.envs.games.game import Game, GameSimulator
from plywise.envs.simulators.implementations import AecSimulator
from plywise.envs.simulators.search_bridge import HostSearchBridge, JaxSearchBridge, SearchBridge


class GameContext:
    """Holds one game's simulator and search bridge, to reuse compiled code across moves."""

    def __init__(self, game: object):
        self.game = game
        self.search_bridge: SearchBridge
        if isinstance(game, Game):
            self._simulator: Any = GameSimulator(game)
            self.search_bridge = HostSearchBridge(self._simulator)
        elif is_instance_of(game, "pettingzoo", "AECEnv"):
            self._simulator = AecSimulator(AecEnvironment(game, simulator=True, info_keys=()))
            self.search_bridge = HostSearchBridge(self._simulator)
        elif is_instance_of(game, "pgx", "Env"):
            from plywise.envs.adapters.pgx_env import PgxEnvironment

            self._simulator = PgxEnvironment(game)
            self.search_bridge = JaxSearchBridge(self._simulator)
        else:
            raise UsageError(
                "plan takes a plywise.Game or a pgx game with its state, or a turn-based (AEC) "
                f"PettingZoo environment; got {game!r:.200}"
            )
        self.spec = self._simulator.spec

    def get_root_state(self, state: object) -> SimulatorOutput:
        """Returns the simulator state and the time step at `state`, as a batch of one."""
        is_stateful = isinstance(self._simulator, AecSimulator)
        if is_stateful != (state is None):
            requirement = (
                "holds its own state, so state must be None"
                if is_stateful
                else "requires the state argument"
            )
            raise UsageError(f"in plan, this game {requirement}")
        if isinstance(self.search_bridge, JaxSearchBridge):
            return jax.tree.map(lambda x: np.asarray(x)[None], self._simulator.make_output(state))
        state, time_step = (
            self._simulator.get_current_output()
            if is_stateful
            else self._simulator.make_output(state, 0)
        )
        return [state], type(time_step)(*(np.asarray(x)[None] for x in time_step[:6]))
