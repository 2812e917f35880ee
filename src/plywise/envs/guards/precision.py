"""Detects observation features whose variation is lost in the conversion to float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.observation_codec import ObservationCodec
from plywise.core.spaces import LeafSpace
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep

WINDOW_LENGTH, STRIDE_FACTOR = 64, 4
"""Each window samples this many observations, at this factor times the stride of the last."""
MAX_TRACKED_FEATURES = 4096
"""The maximum number of features tracked per field, chosen by largest magnitude."""
MAX_RECORDED_SAMPLES = 2**19
"""The number of values sampled from a dataset's field, unless that leaves too few rows."""
MIN_LOST_CHANGES = 8
MIN_SIGNAL_RANGE = 1e-2
"""If other features exist, a smaller variation may be noise from a physics solver or sensor."""
MIN_REPORTED_RANGE = 1e-6
FLOAT64_NOISE = 1e-12
"""A relative variation below this is rounding error."""


class FieldPrecision:
    """Tests consecutive windows of one Box's values."""

    def __init__(self, leaf: LeafSpace, name: str, feature_count: int):
        """`feature_count` is the size of the complete observation."""
        self.leaf, self._name, self._feature_count = leaf, name, feature_count
        self._directions: NDArray[np.bool_] | bool = False
        """[2, features]: whether a feature has increased, and decreased, within an episode."""

    def check_window(
        self, values: NDArray, episodes: NDArray | None, feature_indices: NDArray
    ) -> str | None:
        """Raises `UsageError` if a signal is lost, and returns a warning if one may be.

        `values` are float64 [samples, features]. `episodes` gives each sample's episode, or is
        None if the samples are not in temporal order.
        """
        with np.errstate(all="ignore"):
            changes, float32_values = np.diff(values, axis=0), values.astype(np.float32)
            lost_change_count = ((changes != 0) & (float32_values[1:] == float32_values[:-1])).sum(
                0
            )
            # Trimmed, so that an all-zero first observation does not hide the loss.
            trim_count = len(values) // 10
            low, median, high = np.sort(values, axis=0)[
                [trim_count, len(values) // 2, -1 - trim_count]
            ]
            value_range, resolution = high - low, np.spacing(np.abs(median).astype(np.float32))
            is_lost = (value_range < 2 * resolution) & (
                value_range > FLOAT64_NOISE * np.abs(median)
            )
        is_lost &= lost_change_count >= MIN_LOST_CHANGES
        is_signal = (
            is_lost
            & (value_range >= MIN_SIGNAL_RANGE)
            & ~self._find_monotonic_features(changes, episodes)
        )
        is_fatal = is_lost if is_lost.sum() == self._feature_count else is_signal
        is_reported = is_fatal if is_fatal.any() else is_lost & (value_range >= MIN_REPORTED_RANGE)
        if not is_reported.any():
            return None
        column = is_reported.argmax()
        message = (
            f"{self._name} at index {feature_indices[column]} varies by {value_range[column]:.3g} "
            f"around {median[column]:.6g}, where float32 has a resolution of "
            f"{resolution[column]:.3g}, so the agent cannot observe that variation; subtract the "
            "offset in the environment"
        )
        if is_fatal.any():
            raise UsageError(message)
        return message

    def _find_monotonic_features(
        self, changes: NDArray, episodes: NDArray | None
    ) -> NDArray[np.bool_]:
        """Returns which features may be monotonic, as timestamps and counters are."""
        if episodes is None:
            return np.ones(changes.shape[1], bool)
        directions = np.array([changes > 0, changes < 0])
        self._directions |= directions[:, episodes[1:] == episodes[:-1]].any(1)
        is_monotonic = ~directions.any(1).all(0)
        return np.where(self._directions.any(0), ~self._directions.all(0), is_monotonic)


def make_field_checks(codec: ObservationCodec, prefix: str = "") -> list[FieldPrecision]:
    return [
        FieldPrecision(field.leaf, prefix + field.leaf.name, codec.size)
        for field in codec.fields
        if isinstance(field.leaf.space, spaces.Box) and not field.in_bytes
    ]


def check_recorded_field(
    leaf: LeafSpace, name: str, feature_count: int, values: NDArray, episodes: NDArray | None
) -> str | None:
    """Runs `FieldPrecision.check_window` on one field's `values` in an offline dataset."""
    if not isinstance(leaf.space, spaces.Box) or np.can_cast(values.dtype, np.float32):
        return None
    # Sampling bounds the temporary arrays. Pairs of consecutive rows show the direction of change
    # within an episode, even if episodes are shorter than the stride.
    stride = 1 + min(values.size // MAX_RECORDED_SAMPLES, len(values) // WINDOW_LENGTH)
    indices = np.flatnonzero(np.arange(len(values)) // 2 % stride == 0)
    samples = values[indices].reshape(len(indices), -1).astype(np.float64, copy=False)
    return FieldPrecision(leaf, name, feature_count).check_window(
        samples, None if episodes is None else episodes[indices], np.arange(samples.shape[1])
    )


class _FieldSampler:
    def __init__(self, check: FieldPrecision):
        self._check = check
        self._feature_indices: NDArray | None = None
        self._values: list[NDArray] = []
        self._episodes: list[int] = []

    def add_sample(self, observation: object, episode: int, *, is_sequential: bool) -> str | None:
        value = np.asarray(self._check.leaf.extract_value(observation)).ravel()
        if np.can_cast(value.dtype, np.float32):
            return None
        value = value.astype(np.float64)
        if self._feature_indices is None:
            self._feature_indices = np.sort(np.argsort(-np.abs(value))[:MAX_TRACKED_FEATURES])
        self._values.append(value[self._feature_indices])
        self._episodes.append(episode)
        if len(self._values) < WINDOW_LENGTH:
            return None
        values, episodes = np.array(self._values), np.array(self._episodes)
        self._values, self._episodes = [], []
        return self._check.check_window(
            values, episodes if is_sequential else None, self._feature_indices
        )


class PrecisionMonitor:
    """Samples the raw observations of one instance, at exponentially increasing intervals."""

    def __init__(self, env: Any, warn_once: Callable[[str, str], None]):
        """`env` is a host adapter with `raw_observation`."""
        self._env, self._warn_once = env, warn_once
        spec: Spec = env.spec
        codecs: dict[str | None, ObservationCodec] = {None: spec.observations}
        if spec.agents:
            codecs = dict(zip(spec.agents, spec.multi_agent_codec.observations, strict=True))
        self._samplers = {
            agent: list(map(_FieldSampler, make_field_checks(codec, f"{agent}'s " * bool(agent))))
            for agent, codec in codecs.items()
        }
        self._episode = self._sample_count = 0
        self._stride = self._countdown = 1
        self.is_sequential = spec.players == 1
        """Whether observations are in temporal order, which is false in a planner's tree."""

    def wrap_method(
        self, function: Callable[..., TimeStep], *, is_reset: bool
    ) -> Callable[..., TimeStep]:
        def call_and_sample_observation(*arguments: object) -> TimeStep:
            time_step = function(*arguments)
            self._episode += is_reset
            self._countdown -= 1
            if self._countdown <= 0 and not time_step.terminated:
                self._sample_observation()
            return time_step

        return call_and_sample_observation

    def _sample_observation(self) -> None:
        self._sample_count += 1
        if not self._sample_count % WINDOW_LENGTH:
            self._stride *= STRIDE_FACTOR
        self._countdown, raw_observation = self._stride, self._env.raw_observation
        for agent, observation in (
            raw_observation.items() if self._env.spec.agents else [(None, raw_observation)]
        ):
            for sampler in self._samplers[None if agent is None else str(agent)]:
                if message := sampler.add_sample(
                    observation, self._episode, is_sequential=self.is_sequential
                ):
                    self._warn_once("precision", message)
