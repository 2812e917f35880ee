"""Transfers the constructor of an `EnvFactory` to another process."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import cloudpickle
import gymnasium

from plywise.core.errors import UsageError
from plywise.envs.registry import SIMULATOR_PACKAGES

if TYPE_CHECKING:
    from plywise.envs.factory import EnvFactory


def serialise_factory(make_factory: Callable[[], EnvFactory]) -> bytes:
    """Pickles `make_factory`, with the Gymnasium ids that only this process has registered."""
    env_specs = {
        name: spec
        for name, spec in gymnasium.registry.items()
        if not str(spec.entry_point).startswith(SIMULATOR_PACKAGES)
    }
    # A worker has a different `__main__`, so entry points defined there are pickled by value.
    entry_points = {
        name: getattr(sys.modules["__main__"], str(spec.entry_point).removeprefix("__main__:"))
        for name, spec in env_specs.items()
        if str(spec.entry_point).startswith("__main__:")
    }
    try:
        return cloudpickle.dumps((env_specs, entry_points, make_factory))
    except NameError as error:
        raise UsageError(
            "could not send the environment to a worker process, because in an annotation "
            f"{error}; begin its file with `from __future__ import annotations`"
        ) from error
    except Exception as error:
        raise UsageError(
            f"could not send the environment to a worker process: {error}. Its factory and "
            "env_kwargs must be picklable; create such objects inside the factory, or set workers "
            "to 0"
        ) from error


def deserialise_factory(serialised_factory: bytes) -> functools.partial[EnvFactory]:
    """Registers the ids in `serialised_factory`, and returns its factory constructor."""
    env_specs, entry_points, make_factory = pickle.loads(serialised_factory)
    gymnasium.registry.update(env_specs)
    for name, entry_point in entry_points.items():
        env_specs[name].entry_point = entry_point
    return make_factory
