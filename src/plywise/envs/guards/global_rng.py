"""Makes an environment repeatable although it draws from process-wide random generators.

During its `reset` and `step`, `numpy.random`, `random` and the entropy of a new unseeded NumPy
generator are streams of that instance, seeded by the episode's seed. The caller's generators are
restored after each call.
"""

import contextlib
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.utils import seeding
from numpy.random import bit_generator

from plywise.core.timestep import TimeStep

PROBE_CALLS, MAX_PROBES, CHECK_INTERVAL = 512, 32, 256

_numpy_seeding: Any = bit_generator
"""Its attribute `randbits` supplies the entropy of unseeded generators."""
_swap_lock = threading.Lock()


def get_global_states() -> dict[str, object]:
    """Returns a comparable state for each process-wide generator, by module name."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return {"numpy.random": numpy_state, "random": random.getstate()}


@contextlib.contextmanager
def preserve_global_states() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def preserve_cached_gaussian() -> Iterator[None]:
    """Restores the cached normal sample of `numpy.random`, which a generator swap discards.

    `numpy.random` generates normal samples in pairs, and caches the second.
    """
    state: dict[str, object] = np.random.get_state(legacy=False)
    bit_state = pickle.dumps(np.random.get_bit_generator().state)
    try:
        yield
    finally:
        if state["has_gauss"] and pickle.dumps(np.random.get_bit_generator().state) == bit_state:
            np.random.set_state(state)


class PythonRandomUsage:
    """Whether an environment uses the module `random`, whose state takes 30 µs a call to swap.

    It is swapped during a probe of `PROBE_CALLS` calls, and permanently once a draw is detected. A
    change of its state, which the caller's own code may have caused, starts another probe.
    """

    def __init__(self, warn_once: Callable[[str, str], None]):
        self._warn_once = warn_once
        self.is_used, self.is_swapped = False, True
        self._probe_count, self.calls_until_check = 1, PROBE_CALLS
        self._global_state: tuple[object, ...] | None = None

    def update_probe(self) -> None:
        state = random.getstate()
        has_changed = not self.is_swapped and state != self._global_state
        should_start_probe = has_changed and self._probe_count < MAX_PROBES
        self._probe_count += should_start_probe
        self._global_state, self.is_swapped = state, self.is_used or should_start_probe
        self.calls_until_check = PROBE_CALLS if should_start_probe else CHECK_INTERVAL

    def record_draw(self) -> None:
        self.is_used = True
        if self._probe_count > 1:
            self._warn_once(
                "seeding",
                "the environment draws from the module random only at some steps, so not all of "
                "those draws were seeded and this run cannot be repeated; use self.np_random",
            )


class GlobalRngIsolation:
    """The random streams of one environment instance."""

    def __init__(self, python_usage: PythonRandomUsage, warn_once: Callable[[str, str], None]):
        self._warn_once = warn_once
        self._python_usage, self._process_id = python_usage, os.getpid()
        self._bit_generator = np.random.MT19937(0)
        self._seed_numpy = np.random.RandomState(self._bit_generator).seed
        self.seed_streams(0)

    def seed_streams(self, seed: int) -> None:
        self._seed, self._entropy_count = seed, 0
        self._python_state: tuple | None = None
        self._seed_numpy(seed % 2**32)

    def _derive_entropy(self, bit_count: int) -> int:
        # Gymnasium's generators outlive the episode, so one seed would not determine later ones.
        if is_persistent := sys._getframe(1).f_globals.get("__name__") == seeding.__name__:
            self._warn_once(
                "seeding",
                "the environment draws from an np_random, its own or a space's, that reset does "
                "not seed, so the run cannot be repeated; call super().reset(seed=seed) and draw "
                "from self.np_random",
            )
        # Children that the environment forks must not all get the same value.
        if is_persistent or os.getpid() != self._process_id:
            return random.SystemRandom().getrandbits(bit_count)
        self._entropy_count += 1
        return random.Random(self._seed << 64 | self._entropy_count).getrandbits(bit_count)

    def wrap_method(
        self, function: Callable[..., TimeStep], *, is_reset: bool
    ) -> Callable[..., TimeStep]:
        usage, derive_entropy = self._python_usage, self._derive_entropy
        get_bit_generator, set_bit_generator = (
            np.random.get_bit_generator,
            np.random.set_bit_generator,
        )

        def call_with_isolated_rng(*arguments: Any) -> TimeStep:
            if is_reset:
                self.seed_streams(*arguments)
            usage.calls_until_check -= 1
            if not usage.calls_until_check:
                usage.update_probe()
            # Swaps by several threads would restore each other's generators.
            if not _swap_lock.acquire(False):
                return function(*arguments)
            caller_generator, caller_entropy = get_bit_generator(), _numpy_seeding.randbits
            try:
                set_bit_generator(self._bit_generator)
                _numpy_seeding.randbits = derive_entropy
                if usage.is_swapped:
                    return self._call_with_python_stream(function, arguments)
                return function(*arguments)
            finally:
                set_bit_generator(caller_generator)
                _numpy_seeding.randbits = caller_entropy
                _swap_lock.release()

        return call_with_isolated_rng

    def _call_with_python_stream(
        self, function: Callable[..., TimeStep], arguments: tuple[object, ...]
    ) -> TimeStep:
        caller_state = random.getstate()
        try:
            if state := self._python_state:
                random.setstate(state)
            else:
                # A string is hashed, so that this differs from the environment's `seed(seed)`.
                random.seed(f"plywise {self._seed}")
                state = random.getstate()
            time_step = function(*arguments)
            self._python_state = random.getstate()
            if not self._python_usage.is_used and self._python_state != state:
                self._python_usage.record_draw()
            return time_step
        finally:
            random.setstate(caller_state)
