"""Rejects options whose arrays cannot fit in memory, using only the array shapes."""

import math

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

from plywise.core.agent import Algorithm
from plywise.core.errors import UsageError
from plywise.core.sharding import count_shards
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.storage import system_info

STATE_COPIES = 3
"""One copy each for the current state, the updated state and the checkpoint."""
TRAJECTORY_COPIES = 3
"""One copy each for the collected steps, the stacked array and the device array."""
MATERIALISING_PRIMITIVES = frozenset(
    ("dot_general", "conv_general_dilated", "gather", "scan", "while", "sort")
)
"""The primitives whose outputs XLA allocates. It may eliminate other outputs by fusion."""
OVERSIZED_OPTION_RATIO = 8
"""The error message names any option that is at least this multiple of its default."""


def count_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def find_largest_intermediate(jaxpr: Jaxpr) -> int:
    """Returns the bytes of the largest array that running `jaxpr` allocates."""
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += map(find_largest_intermediate, jaxprs_in_params(equation.params))
        if equation.primitive.name in MATERIALISING_PRIMITIVES:
            sizes += [count_bytes(x.aval) for x in equation.outvars]
    return max(sizes)


def require_memory(options: Algorithm, requirements: dict[str, tuple[int, list[str]]]) -> None:
    """Raises `UsageError` if the sum of `requirements` exceeds the free memory.

    `requirements` maps a description to a size in bytes and the names of the options that usually
    determine that size.
    """
    required_bytes, free_bytes = (
        sum(size_bytes for size_bytes, _ in requirements.values()),
        system_info.get_free_memory(),
    )
    if required_bytes <= free_bytes:
        return
    description, (size_bytes, related_names) = max(
        requirements.items(), key=lambda item: item[1][0]
    )
    values = options.to_dict()
    oversized_names = [name for name in values if _is_option_oversized(options, name)]
    names = oversized_names + [
        name for name in related_names if name in values or name == "num_envs"
    ]
    assignments = (
        f"{name}={values[name]}" if name in values else name for name in dict.fromkeys(names)
    )
    raise UsageError(
        f"training needs about {required_bytes / 1e9:,.1f} GB of memory, "
        f"{size_bytes / 1e9:,.1f} GB of it for {description}, "
        f"but {free_bytes / 1e9:,.1f} GB is free; lower {' or '.join(assignments)}"
    )


def check_replay_size(
    buffer: ReplayBuffer, replay_size: int, trajectory_spec: Transition, *, on_device: bool
) -> None:
    """Raises `UsageError` if `replay_size` is too small to sample or too large for memory."""
    num_envs, row_bytes = trajectory_spec.reward.shape[1], buffer.row_bytes
    min_size = buffer.min_size
    if replay_size < min_size:
        raise UsageError(
            f"replay_size must be at least {min_size:,} to store complete samples from "
            f"{num_envs} environment instances, got {replay_size:,}"
        )
    # Loading a checkpoint temporarily requires two copies of the replay buffer.
    free_bytes = system_info.get_free_memory(on_device=on_device, shard_count=count_shards())
    max_size = min(free_bytes // (2 * row_bytes), 2**30)
    if replay_size > max_size:
        raise UsageError(
            f"replay_size {replay_size:,} needs {replay_size * row_bytes / 1e9:,.1f} GB, and "
            f"twice that to resume, but {free_bytes / 1e9:,.1f} GB of memory is free; use at "
            f"most {max_size:,}"
        )


def _is_option_oversized(options: Algorithm, name: str) -> bool:
    value, default = (
        max(x, default=0) if isinstance(x, tuple) else x
        for x in (getattr(options, name), getattr(type(options), name, None))
    )
    return type(value) is type(default) is int and value >= OVERSIZED_OPTION_RATIO * default > 0
