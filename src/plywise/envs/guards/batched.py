"""Applies the guards of host environments to the adapter of a vector environment."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

from plywise.core.environment import BatchedEnvironment
from plywise.core.timestep import TimeStep
from plywise.envs.guards.global_rng import GlobalRngIsolation
from plywise.envs.guards.instrumentation import Instrumentation
from plywise.envs.guards.precision import PrecisionMonitor

GUARDED_METHODS = {"reset": "reset", "begin_next_episodes": "reset", "step": "step"}
"""The methods that call the environment, and their names in error messages."""

type Methods = dict[str, Callable[..., TimeStep]]


@contextlib.contextmanager
def instrument_batched_adapter(
    instrumentation: Instrumentation, adapter: BatchedEnvironment, *, is_user_code: bool
) -> Iterator[None]:
    """Overrides the methods of `adapter` with guarded ones, within the context."""
    methods = {name: getattr(adapter, name) for name in GUARDED_METHODS if hasattr(adapter, name)}
    if is_user_code and instrumentation.isolate_rng:
        methods = _isolate_rng(instrumentation, methods)
    if is_user_code and instrumentation.check_precision:
        methods["step"] = _monitor_precision(instrumentation, adapter, methods["step"])
    for name, method in methods.items():
        setattr(adapter, name, instrumentation.guard.wrap_function(method, GUARDED_METHODS[name]))
    try:
        yield
    finally:
        # The overrides form reference cycles, which would keep the environment in memory.
        for name in methods:
            delattr(adapter, name)


def _isolate_rng(instrumentation: Instrumentation, methods: Methods) -> Methods:
    """All instances share one set of streams, which each reset of all of them seeds."""
    isolation = GlobalRngIsolation(instrumentation.python_random_usage, instrumentation.warn_once)
    methods = {
        name: isolation.wrap_method(method, is_reset=False) for name, method in methods.items()
    }

    def seed_and_reset(seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        if indices is None:
            isolation.seed_streams(seeds[0])
        return methods["reset"](seeds, indices)

    return methods | {"reset": seed_and_reset}


def _monitor_precision(
    instrumentation: Instrumentation, adapter: BatchedEnvironment, step: Callable[..., TimeStep]
) -> Callable[..., TimeStep]:
    """Returns `step`, which also passes the first instance to a `PrecisionMonitor`."""
    first_instance = SimpleNamespace(spec=adapter.spec, raw_observation=None)
    monitor = PrecisionMonitor(first_instance, instrumentation.warn_once)
    record_step, record_end = (
        monitor.wrap_method(lambda time_step: time_step, is_reset=is_end)
        for is_end in (False, True)
    )

    def step_and_record(*arguments: object) -> TimeStep:
        time_step = step(*arguments)
        is_done = bool(time_step.terminated[0] or time_step.truncated[0])
        first_instance.raw_observation = adapter.get_raw_observation()
        (record_end if is_done else record_step)(time_step._replace(terminated=is_done))
        return time_step

    return step_and_record
