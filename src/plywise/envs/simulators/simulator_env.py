"""Wraps a simulator as a host environment, whose current state a search can start from."""

from typing import Any

from plywise.core.environment import Simulator
from plywise.core.timestep import TimeStep
from plywise.envs.games.game import GameSimulator


class SimulatorEnv:
    is_simulator = True

    def __init__(self, simulator: Simulator, time_limit: int | None = None):
        self.rules, self.spec, self.time_limit = simulator, simulator.spec, time_limit

    def reset(self, seed: int) -> TimeStep:
        self.output = self.rules.start_episode(seed)
        return self.output[1]

    def step(self, action: Any) -> TimeStep:
        action_index = int(action - self.spec.action_space.start)  # type: ignore[attr-defined]
        if isinstance(self.rules, GameSimulator):
            self.output = self.rules.step_and_validate(self.output, action_index)
        else:
            (self.output,) = self.rules.simulate_steps([self.output[0]], [action_index])
        return self.output[1]

    @property
    def raw_observation(self) -> object:
        if isinstance(self.rules, GameSimulator):
            return self.rules.get_raw_observation(self.output)
        return self.spec.observations.decode_row(self.output[1].observation)
