"""Evaluates the goal methods of a host or a JAX environment on batches of goal pairs."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from plywise.core.errors import GoalMethodError
from plywise.core.goal_codec import GOAL_KEYS, GoalCodec
from plywise.core.goal_functions import REWARD_METHOD, TERMINATION_METHOD, GoalOutcomes, GoalQuery
from plywise.envs.goal_methods import GoalMethod, GoalMethods

MAX_PADDED_BATCH_SIZE = 64
"""A small batch of goals is repeated until it is longer than a goal, up to this size."""

logger = logging.getLogger("plywise")


def _make_call_error(name: str, error: Exception, requirement: str) -> GoalMethodError:
    summary = str(error).partition("\n")[0]
    return GoalMethodError(
        f"her called {name}(achieved_goal, desired_goal, info={{}}), which raised "
        f"{type(error).__name__}: {summary}. It must {requirement} one scalar from the two goals "
        "alone, as info is not stored"
    )


def _decode_pairs[Values: (NDArray, Array)](
    codec: GoalCodec, goal_pairs: Values
) -> tuple[object, object]:
    achieved_goals, desired_goals = (
        codec.decode_goals(goal_pairs[:, index], key) for index, key in enumerate(GOAL_KEYS)
    )
    return achieved_goals, desired_goals


def _iterate_rows(batch: object) -> Iterable[object]:
    if isinstance(batch, np.ndarray):
        return batch
    leaves, structure = jax.tree.flatten(batch)
    return map(partial(jax.tree.unflatten, structure), zip(*leaves, strict=True))


class HostGoalMethod:
    """Calls a NumPy method once per batch or, if it is not vectorised, once per goal pair."""

    def __init__(self, name: str, method: GoalMethod, codec: GoalCodec):
        self._name, self._method, self._codec = name, method, codec
        self._is_vectorised = True
        """False after the first batch for which the method fails or returns the wrong shape."""

    def __call__(self, goal_pairs: NDArray, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Returns one value for each of `goal_pairs`, [batch, 2, goal size], where `mask`."""
        if self._is_vectorised and (values := self._call_on_batch(goal_pairs)) is not None:
            return values
        values = np.zeros(len(mask), np.float32)
        rows = zip(*map(_iterate_rows, _decode_pairs(self._codec, goal_pairs[mask])), strict=True)
        try:
            results = [self._method(achieved, desired, {}) for achieved, desired in rows]
            values[mask] = np.array(results, np.float32).reshape(len(results))
        except Exception as error:
            raise _make_call_error(self._name, error, "compute") from error
        # Gymnasium-Robotics does not vectorise `compute_terminated`, which is rarely expensive.
        if self._is_vectorised and self._name == REWARD_METHOD:
            logger.warning(
                "%s does not return one value per row for a batch of goals, so her calls it once "
                "per goal, which is slower; reduce over the last axis, as with axis=-1",
                self._name,
            )
        self._is_vectorised = False
        return values

    def _call_on_batch(self, goal_pairs: NDArray) -> NDArray[np.float32] | None:
        # A method that reduces the wrong axis is detectable if the batch axis is the longest.
        pair_count, _, goal_size = goal_pairs.shape
        if pair_count <= goal_size and goal_size <= MAX_PADDED_BATCH_SIZE:
            goal_pairs = goal_pairs[np.arange(goal_size + 1) % pair_count]
        try:
            result = self._method(*_decode_pairs(self._codec, goal_pairs), {})
            values = np.asarray(result, np.float32)
        except Exception:
            # The call on single goals reports any error that is not due to the batch axis.
            return None
        is_vector = values.shape in ((len(goal_pairs),), (len(goal_pairs), 1))
        return values.ravel()[:pair_count] if is_vector else None


class HostGoalFunctions:
    def __init__(self, methods: GoalMethods, codec: GoalCodec):
        self._methods = {name: HostGoalMethod(name, x, codec) for name, x in methods.items()}

    def compute_outcomes(self, query: GoalQuery[NDArray]) -> GoalOutcomes[NDArray]:
        arguments = query.goal_pairs.reshape(-1, *query.goal_pairs.shape[-2:]), query.mask.ravel()
        reward = self._methods[REWARD_METHOD](*arguments)
        if not np.isfinite(reward).all():
            index = np.isfinite(reward).argmin()
            achieved_goal, desired_goal = arguments[0][index]
            raise GoalMethodError(
                f"{REWARD_METHOD} returned {reward[index]} for achieved_goal {achieved_goal} and "
                f"desired_goal {desired_goal}, but must be finite for all goals"
            )
        method = self._methods.get(TERMINATION_METHOD)
        terminated = method(*arguments) != 0 if method else np.zeros(len(reward), bool)
        return GoalOutcomes(reward.reshape(query.mask.shape), terminated.reshape(query.mask.shape))


class JaxGoalFunctions:
    """Maps the methods of a JAX environment, which take one pair of goals, with `vmap`."""

    def __init__(self, methods: GoalMethods, codec: GoalCodec):
        self._methods, self._codec = methods, codec
        self.compute_outcomes: Callable[[GoalQuery], GoalOutcomes[Array]] = jax.jit(
            self._trace_outcomes
        )

    def _trace_outcomes(self, query: GoalQuery[Array]) -> GoalOutcomes[Array]:
        goals = _decode_pairs(self._codec, query.goal_pairs.reshape(query.mask.size, 2, -1))

        def map_method(name: str, dtype: type[np.generic]) -> Array:
            method = self._methods.get(name, lambda *_: False)

            def compute_scalar(achieved_goal: object, desired_goal: object) -> Array:
                return jnp.asarray(method(achieved_goal, desired_goal, {})).reshape(())

            try:
                values = jax.vmap(compute_scalar)(*goals)
            except Exception as error:
                raise _make_call_error(name, error, "use jax.numpy to compute") from error
            return values.astype(dtype).reshape(query.mask.shape)

        return GoalOutcomes(
            map_method(REWARD_METHOD, np.float32), map_method(TERMINATION_METHOD, np.bool_)
        )
