"""Finds random generators that an environment holds and that `reset(seed=...)` does not seed."""

import pickle
import random
import types
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeGuard

import numpy as np

from plywise.core.timestep import TimeStep
from plywise.envs.adapters.dispatch import StatefulEnv

MAX_OBJECTS, MAX_CONTAINER_ITEMS = 500, 16
"""Limits of the breadth-first search through an environment's attributes."""
MIN_SYSTEM_ENTROPY = 2**96
"""An unseeded NumPy generator gets 128 bits. Seeds are far smaller."""
SKIPPED_TYPES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, np.ndarray)

type RandomGenerator = np.random.Generator | np.random.RandomState | random.Random


def _list_members(owner: Any, path: str) -> list[tuple[str, object]]:
    """Returns the (path, value) of each item or attribute of `owner`.

    It runs none of `owner`'s code, because that may be a proxy for a remote or physical system.
    """
    if type(owner) in (dict, list, tuple):
        items = owner.items() if type(owner) is dict else enumerate(owner)
        return [(f"{path}[{key}]", x) for key, x in list(islice(items, MAX_CONTAINER_ITEMS))]
    try:
        attributes = dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError, TypeError:
        return []
    return [(f"{path}.{name}", value) for name, value in attributes.items()]


def _is_candidate(value: Any) -> TypeGuard[RandomGenerator]:
    """Returns whether `value` may be an unseeded generator. `random.Random` records no seed."""
    if issubclass(type(value), np.random.Generator | np.random.RandomState):
        bit_generator = value._bit_generator
        entropy = getattr(bit_generator.seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy >= MIN_SYSTEM_ENTROPY
    return type(value) is random.Random


def find_generators(env: StatefulEnv) -> dict[RandomGenerator, str]:
    """Returns the path of each possibly unseeded generator in `env`, its classes or its modules."""
    unwrapped_env = env.unwrapped
    queue = deque([(type(unwrapped_env).__name__, unwrapped_env), (type(env).__name__, env)])
    for base in type(unwrapped_env).__mro__[:-1]:
        queue += [(f"{base.__name__}.{name}", x) for name, x in vars(base).items()]
        # Found through its methods, because a class that was pickled by value has no module.
        for method in vars(base).values():
            if isinstance(method, types.FunctionType):
                scope = method.__globals__
                queue += [(name, scope[name]) for name in method.__code__.co_names if name in scope]
    generators: dict[RandomGenerator, str] = {}
    visited_objects: dict[int, object] = {}
    while queue and len(visited_objects) < MAX_OBJECTS:
        path, value = queue.popleft()
        if issubclass(type(value), SKIPPED_TYPES) or id(value) in visited_objects:
            continue
        visited_objects[id(value)] = value
        if _is_candidate(value):
            generators[value] = path
        else:
            queue += _list_members(value, path)
    return generators


def _get_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return pickle.dumps(generator._bit_generator.state)


def _was_reseeded(generator: RandomGenerator, previous_state: Any) -> bool:
    if not isinstance(generator, random.Random):
        return False
    # Draws leave the Mersenne Twister's array unchanged, except to regenerate it every 624 words.
    advanced_generator = random.Random(0)
    advanced_generator.setstate(previous_state)
    advanced_generator.getrandbits(32 * 624)
    return generator.getstate()[1][:-1] not in (
        previous_state[1][:-1],
        advanced_generator.getstate()[1][:-1],
    )


class GeneratorMonitor:
    """Warns once a generator that outlived a reset is drawn from. It never calls the environment.

    It searches at resets 1, 2, 4, 8 and so on, and compares states at those and at such steps.
    """

    def __init__(self, env: StatefulEnv, warn_once: Callable[[str, str], None]):
        self._env, self._warn_once = env, warn_once
        self._unseeded_generators: list[tuple[RandomGenerator, str, object]] = []
        """Each generator with its path and an earlier state."""
        self._reset_count = self._step_count = 0
        self._seed: int | None = None

    def wrap_reset(self, reset: Callable[[int], TimeStep]) -> Callable[[int], TimeStep]:
        def reset_and_find_generators(seed: int) -> TimeStep:
            # Reseeding with the same `seed` is indistinguishable from not seeding.
            is_repeated, self._seed = seed == self._seed, seed
            self._reset_count += not is_repeated
            if is_repeated or self._reset_count.bit_count() > 1:
                return reset(seed)
            self._compare_states()
            states = {generator: _get_state(generator) for generator in find_generators(self._env)}
            time_step = reset(seed)
            self._unseeded_generators = [
                (generator, path, states[generator])
                for generator, path in (find_generators(self._env) if states else {}).items()
                if generator in states and not _was_reseeded(generator, states[generator])
            ]
            self._compare_states()
            return time_step

        return reset_and_find_generators

    def wrap_step(self, step: Callable[[object], TimeStep]) -> Callable[[object], TimeStep]:
        def step_and_compare_states(action: object) -> TimeStep:
            time_step = step(action)
            if self._unseeded_generators:
                self._step_count += 1
                if self._step_count.bit_count() == 1:
                    self._compare_states()
            return time_step

        return step_and_compare_states

    def _compare_states(self) -> None:
        for generator, path, state in self._unseeded_generators:
            if _get_state(generator) != state:
                self._warn_once(
                    "seeding",
                    f"the environment draws from the random generator {path}, which reset does "
                    "not seed, so the run may not be repeatable and evaluations do not share "
                    "their episodes; call super().reset(seed=seed) and draw from self.np_random",
                )
