"""Fingerprints that detect changes in user code without storing the code."""

import contextlib
import dis
import functools
import hashlib
import inspect
import math
import sys
import zlib
from pathlib import Path

import jax
import numpy as np

from plywise.core.agent import Algorithm
from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.envs.adapters.gymnasium_vector_inspection import (
    find_vectoriser,
    is_vector_env,
    list_vector_layers,
)
from plywise.envs.registry import PETTINGZOO, EnvSource, get_import_directory, needs_user_code
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import ParameterLayout
from plywise.storage.reachable_code import ReachableCode

SCALAR_TYPES = int | float | str | bool
CONSTANT_OPCODES = "LOAD_CONST", "LOAD_SMALL_INT"


def compute_network_fingerprint(algorithm: Algorithm, spec: Spec) -> list[float] | None:
    """Returns four random projections of the custom `network`'s features, or None without one.

    Weights and inputs are fixed, so the result identifies the computation, whatever the run's seed.
    """
    if (network := algorithm.to_dict().get("network")) is None:
        return None
    encoder = ObservationEncoder(spec, "flat", normalise=False, memory_size=0, make_network=network)
    # The stream of `RandomState` is frozen; that of `Generator` may change between releases.
    generator, layout = np.random.RandomState(0), ParameterLayout(encoder)
    weights = [
        generator.normal(size=size) / max(1, size / max(leaf.shape, default=1)) ** 0.5
        for leaf in jax.tree.leaves(encoder)
        for size in [math.prod(leaf.shape)]
    ]
    rows = generator.uniform(0, 1, (2, spec.observations.size)).astype(np.float32)
    rows[:, encoder.raw_size :] *= 255
    compute_features = jax.jit(
        lambda vector, *inputs: layout.unflatten_parameters(vector).compute_features(*inputs)
    )
    with jax.default_matmul_precision("highest"):
        arguments = np.concatenate(weights, dtype=np.float32), encoder.init_statistics(), rows
        features = np.nan_to_num(np.ravel(compute_features(*arguments)))
    return (generator.normal(size=(4, len(features))) @ features).tolist()


def check_network_fingerprint(
    expected: list[float] | None, actual: list[float] | None, subject_name: object
) -> None:
    """Raises `UsageError` if the fingerprints `expected` and `actual` differ.

    The tolerance allows for rounding differences between devices and JAX releases.
    """
    if expected and actual and not np.allclose(actual, expected, 0, 1e-3 * np.abs(expected).max()):
        raise UsageError(
            f"{subject_name} was trained with a different network: this one computes different "
            "outputs from the same weights. Pass the original network"
        )


def compute_environment_fingerprint(env: EnvSource) -> str | None:
    """Returns a hash of the user's code that `env` can reach, or None if it reaches none.

    Comments, formatting, file locations and unrelated statements do not affect the hash. Call this
    after creating the environment once, so that any Gymnasium ids that it uses are registered.
    """
    directory = get_import_directory(env)
    code = ReachableCode([str(directory)] * bool(directory) + sys.path)
    if is_vector_env(env):
        instance_factories = getattr(find_vectoriser(env), "env_fns", ())
        code.add_value("", (*list_vector_layers(env), *list(instance_factories)[:1]))
    elif not isinstance(env, str):
        code.add_value("", env)
    elif (location := env.rpartition(":"))[0].endswith(".py"):
        code.add_file(Path(location[0]), location[2])
    elif env.startswith(PETTINGZOO) and needs_user_code(env):
        for name in ("parallel_env", "env"):
            code.add_module_attribute(env.removeprefix(PETTINGZOO), (name,))
    else:
        code.add_registered_id(env)
    if not code.has_user_code:
        return None
    return hashlib.sha256(repr(sorted(code.fragments)).encode()).hexdigest()[:12]


def compute_factory_fingerprint(factory: object) -> int | None:
    """Returns a checksum of the scalars in a lambda, closure or partial, and otherwise None.

    The name of such a `factory` does not identify the values that it captures.
    """
    if isinstance(factory, functools.partial):
        parts = [getattr(factory.func, "__qualname__", ""), *factory.args]
        parts += [x for pair in sorted(factory.keywords.items()) for x in pair]
    elif inspect.isfunction(factory) and "<" in factory.__qualname__:
        code = factory.__code__
        # Small integers are instruction operands, and do not appear in `co_consts`.
        constant_loads = (x for x in dis.get_instructions(code) if x.opname in CONSTANT_OPCODES)
        parts = [*(x.argval for x in constant_loads), *code.co_names, *(factory.__defaults__ or ())]
        parts += [factory.__globals__.get(name) for name in code.co_names]
        for cell in factory.__closure__ or ():
            # A cell is empty until its variable is assigned.
            with contextlib.suppress(ValueError):
                parts.append(cell.cell_contents)
    else:
        return None
    return zlib.crc32(repr([x for x in parts if isinstance(x, SCALAR_TYPES)]).encode())
