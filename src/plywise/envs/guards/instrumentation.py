"""Wraps the `reset` and `step` of host adapters in their common guards."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from plywise.core.environment import HostEnvironment
from plywise.core.timestep import TimeStep
from plywise.envs.games.game import GameSimulator
from plywise.envs.guards.call_guard import CallGuard
from plywise.envs.guards.global_rng import GlobalRngIsolation, PythonRandomUsage
from plywise.envs.guards.precision import PrecisionMonitor
from plywise.envs.guards.unseeded_generators import GeneratorMonitor
from plywise.envs.simulators.simulator_env import SimulatorEnv

GAME_METHODS = {"start_episode": "start", "simulate_steps": "move", "step_and_validate": "move"}
"""The methods of `GameSimulator` that run user code, and their names in error messages."""

logger = logging.getLogger("plywise")


class Instrumentation:
    """The guards shared by all instances of one environment in one process."""

    def __init__(self, step_timeout: float | None, *, check_precision: bool, isolate_rng: bool):
        self.guard = CallGuard(step_timeout)
        self.check_precision, self.isolate_rng = check_precision, isolate_rng
        self.python_random_usage = PythonRandomUsage(self.warn_once)
        self.warnings: dict[str, str] = {}
        """The first warning of each topic."""

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warnings:
            self.warnings[topic] = message
            logger.warning("%s", message)

    @contextlib.contextmanager
    def instrument_adapter(self, adapter: HostEnvironment, *, is_user_code: bool) -> Iterator[None]:
        """Overrides the methods of `adapter`, so that simulators call the wrapped ones too."""
        if isinstance(adapter, SimulatorEnv) and isinstance(adapter.rules, GameSimulator):
            target: object = adapter.rules
            overrides: dict[str, object] = {
                name: self.guard.wrap_function(getattr(target, name), label)
                for name, label in GAME_METHODS.items()
            }
        else:
            target, overrides = adapter, self._wrap_methods(adapter, is_user_code)
        for name, value in overrides.items():
            setattr(target, name, value)
        try:
            yield
        finally:
            # The overrides form reference cycles, which would keep the environment in memory.
            for name in overrides:
                delattr(target, name)

    def _wrap_methods(self, adapter: HostEnvironment, is_user_code: bool) -> dict[str, object]:
        reset: Callable[..., TimeStep] = adapter.reset
        step: Callable[..., TimeStep] = adapter.step
        attributes: dict[str, object] = {}
        if is_user_code and hasattr(adapter, "env"):
            if self.isolate_rng:
                isolation = GlobalRngIsolation(self.python_random_usage, self.warn_once)
                reset = isolation.wrap_method(reset, is_reset=True)
                step = isolation.wrap_method(step, is_reset=False)
            generator_monitor = GeneratorMonitor(adapter.env, self.warn_once)
            reset, step = generator_monitor.wrap_reset(reset), generator_monitor.wrap_step(step)
            if self.check_precision:
                precision_monitor = attributes["precision_monitor"] = PrecisionMonitor(
                    adapter, self.warn_once
                )
                reset = precision_monitor.wrap_method(reset, is_reset=True)
                step = precision_monitor.wrap_method(step, is_reset=False)
        return attributes | {
            "reset": self.guard.wrap_function(reset, "reset"),
            "step": self.guard.wrap_function(step, "step"),
        }
