"""Step counters, and the values that depend on them.

The learning rate uses `optax.exponential_decay` instead, which counts in the optimiser's state.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

MAX_STEPS = 2**31 - 1

Counter = Int[Array, ""]


def add_steps_saturating(steps: Counter, increment: int) -> Counter:
    """Returns `steps + increment`, saturating at `MAX_STEPS` instead of overflowing int32."""
    return jnp.minimum(steps, MAX_STEPS - increment) + increment


def is_before(steps: Int[Array, " *batch"], end_step: int | None) -> Bool[Array, " *batch"]:
    """Returns `steps < end_step`. An `end_step` of None or beyond int32 means `MAX_STEPS`."""
    return steps < (MAX_STEPS if end_step is None else min(end_step, MAX_STEPS))


def anneal_linearly(
    steps: Counter, initial: float, final: float, duration: int
) -> Float[Array, ""] | float:
    """Returns initial + (final - initial) * clip(steps / duration, 0, 1).

    The value stays at `initial` if `duration` is 0.
    """
    progress = (steps / float(duration)).clip(0, 1) if duration else 0
    return initial + (final - initial) * progress


def select_stage_value(
    steps: Counter, values: Sequence[float], boundaries: Sequence[int]
) -> Float[Array, ""]:
    """Returns `values[n]`, where n is the number of `boundaries` that `steps` has reached."""
    if not boundaries:
        # JAX 0.11's partitioner crashes on a `shard_map` that closes over an empty array.
        return jnp.float32(values[0])
    return jnp.array(values, jnp.float32)[(steps >= jnp.array(boundaries, jnp.int32)).sum()]


def get_target_rate(update_count: Counter, rate: float, period: int) -> Float[Array, ""]:
    """Returns the Polyak coefficient: `rate` in the last update of each `period`, otherwise 0."""
    return jnp.where((update_count + 1) % period, 0, rate)


def update_periodically[*State](
    update_count: Counter, period: int, update: Callable[[*State], tuple[*State]], *state: *State
) -> tuple[*State]:
    """Returns `update(*state)` in the first update of each `period`, and otherwise `state`."""
    if period == 1:
        return update(*state)
    return jax.lax.cond(
        update_count % period == 0, update, lambda *unchanged_state: unchanged_state, *state
    )
