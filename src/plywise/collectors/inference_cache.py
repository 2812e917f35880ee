"""Evaluates a planner's network once per observation, until its parameters change."""

import zlib
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.agents.width.agent import NetworkOutput, WidthAgent
from plywise.core.finite_checks import require_finite
from plywise.core.observation_codec import ObservationCodec

MAX_CACHE_SIZE = 1024


class InferenceCache:
    def __init__(self, agent: WidthAgent, codec: ObservationCodec):
        self._unpack_policy, self._evaluate_states = (
            jax.jit(agent.unpack_policy),
            jax.jit(agent.evaluate_states),
        )
        self._codec, self.error_context = codec, "on resuming"

    def set_policy(self, policy: PyTree, error_context: str, *, uniform: bool = False) -> None:
        """Sets the parameters to `policy`, and clears the cache.

        With `uniform`, logits and values are zero, so the network supplies only the features.
        """
        self._policy, self.error_context, self._is_uniform = (
            self._unpack_policy(policy),
            error_context,
            uniform,
        )
        self._cache: dict[bytes, NetworkOutput] = {}

    @property
    def value_scale(self) -> float:
        return float(self._policy.reward_scale)

    def __call__(self, observations: Sequence[NDArray]) -> list[NetworkOutput]:
        """Returns the network output of each observation, evaluating cache misses as one batch."""
        if len(self._cache) > MAX_CACHE_SIZE:
            self._cache.clear()
        keys = [_CacheKey(observation) for observation in observations]
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in self._cache]:
            missing_observations = [np.frombuffer(key, self._codec.dtype) for key in missing_keys]
            self._cache.update(
                zip(missing_keys, self._evaluate_batch(missing_observations), strict=False)
            )
        return [self._cache[key] for key in keys]

    def _evaluate_batch(self, observations: list[NDArray]) -> list[NetworkOutput]:
        # Padded to a power of two, because each batch size is compiled separately.
        batch = np.array(
            observations
            + observations[:1] * (2 ** (len(observations) - 1).bit_length() - len(observations))
        )
        self._codec.require_finite(batch, self.error_context)
        logits, values, features, abstract_features = (
            [None] * len(batch) if x is None else np.asarray(x)
            for x in self._evaluate_states(self._policy, batch)
        )
        assert isinstance(logits, np.ndarray) and isinstance(values, np.ndarray)
        require_finite("policy or value", logits + values[:, None], self.error_context)
        logits_and_values = ((x * (not self._is_uniform)).tolist() for x in (logits, values))
        return list(
            map(NetworkOutput, *logits_and_values, features, abstract_features, strict=True)
        )


class _CacheKey(bytes):
    def __hash__(self) -> int:
        # On an image, CRC-32 takes a fraction of the time of the built-in hash.
        return zlib.crc32(self)
