"""The adapter for Gymnasium environments."""

import inspect
import math
import reprlib
import time
import warnings
from annotationlib import Format
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.optional_types import is_instance_of
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.guards.precision import PrecisionMonitor

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

MASK_KEY, MASK_METHOD_NAME = "action_mask", "action_masks"

INTERMITTENT_MASK_WARNING = (
    "the environment returns an action mask at some steps and none at others, where every action "
    "is then treated as legal; return one from both reset and step"
)


def get_observation_mask(observation: object) -> Any:
    """Returns the action mask in `observation`, a dict or an object with fields, or None."""
    if isinstance(observation, dict):
        return observation.get(MASK_KEY)
    return getattr(observation, MASK_KEY, None)


def extract_info_values(info: Mapping[str, object], keys: Sequence[str]) -> NDArray | None:
    """Returns the values of `keys` in `info` as float32, NaN where missing; None without keys."""
    values = [
        convert_to_float(info.get(key, math.nan), f"for log_info, info[{key!r}]") for key in keys
    ]
    return np.array(values, np.float32) if keys else None


def list_wrapper_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Returns `env` and every environment that it wraps, outermost first."""
    return [env, *list_wrapper_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def find_time_limit(env: gymnasium.Env) -> int | None:
    """Returns an upper bound on the length of an episode, if `env` declares one.

    The outermost `TimeLimit` applies. A frame skip around it only shortens episodes.
    """
    for layer in list_wrapper_layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            # `spec` is None for an unregistered environment, whatever wraps it.
            return layer._max_episode_steps
    if (spec := env.spec) and spec.max_episode_steps:
        return spec.max_episode_steps
    # Atari's emulator truncates by itself, and a step takes at least one frame.
    emulator = getattr(env.unwrapped, "ale", None)
    if is_instance_of(emulator, "ale_py", "ALEInterface"):
        return emulator.getInt("max_num_frames_per_episode") or None  # type: ignore[union-attr]
    return None


def reject_running_normalisation(layers: Sequence[object], wrappers: ModuleType) -> None:
    """Raises `UsageError` if a layer rescales by statistics that it is still updating.

    `wrappers` is Gymnasium's module of wrappers for single or for vector environments.
    """
    for layer in layers:
        if isinstance(layer, wrappers.NormalizeObservation):
            consequence = "the policy would receive different inputs in evaluation and deployment"
        elif isinstance(layer, wrappers.NormalizeReward):
            consequence = (
                "returns would have a different scale in each instance and each evaluation"
            )
        else:
            continue
        if layer.update_running_mean:
            raise UsageError(
                f"the environment is wrapped in {type(layer).__name__}, whose running statistics "
                f"are not saved with the policy, so {consequence}. Remove the wrapper: plywise "
                "already normalises observations and rewards. Fixed statistics are accepted: set "
                "update_running_mean = False on that wrapper"
            )


def convert_to_float(value: object, name: str, expected: str = "a scalar") -> float:
    """Returns `value` as a float, or raises a `UsageError` that `name` must be `expected`."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be {expected}, got {value!r:.200}") from error


class TimedAdapter:
    """An adapter whose environment steps in this thread, so that its first step can be timed."""

    env: gymnasium.Env | ParallelEnv
    first_step_cost: tuple[float, float] | None = None
    """The wall time and CPU time of the first step, in seconds."""

    def _step_env(self, action: Any) -> Any:
        if self.first_step_cost:
            return self.env.step(action)
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        result = self.env.step(action)
        self.first_step_cost = time.perf_counter() - wall_start, time.thread_time() - cpu_start
        return result


class GymnasiumEnvironment(TimedAdapter):
    env: gymnasium.Env
    precision_monitor: PrecisionMonitor | None = None

    def __init__(self, env: gymnasium.Env, *, simulator: bool, info_keys: Sequence[str]):
        try:
            for layer in list_wrapper_layers(env):
                inspect.signature(layer.reset, annotation_format=Format.FORWARDREF).bind(seed=0)
        except TypeError as error:
            raise UsageError(
                f"{type(layer).__name__} must define reset(self, *, seed=None, options=None)"
            ) from error
        reject_running_normalisation(list_wrapper_layers(env), gymnasium.wrappers)
        self.env, self.is_simulator, self._info_keys = env, simulator, info_keys
        self.time_limit = find_time_limit(env)
        self.spec = Spec(
            observation_space=env.observation_space,
            action_space=env.action_space,
            cells=env.metadata.get("cells", 0),
        )
        self._observation_codec, self._action_codec = self.spec.observations, self.spec.actions
        self._has_mask_method = any(
            hasattr(type(layer), MASK_METHOD_NAME) or MASK_METHOD_NAME in vars(layer)
            for layer in list_wrapper_layers(env)
        )
        self._may_have_mask = self._has_mask_method or isinstance(
            env.observation_space, gymnasium.spaces.Dict
        )
        self._had_mask: bool | None = None
        self.previous_observation: NDArray | None = None
        """Replaces an unusable terminal observation. A simulator clears it before each step."""

    def reset(self, seed: int) -> TimeStep:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError("the environment's reset must return (observation, info dict)")
        return self._make_time_step(result[0], 0.0, False, False, result[1])

    def step(self, action: object) -> TimeStep:
        result = self._step_env(action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
            raise UsageError(
                "the environment's step must return (observation, reward, terminated, truncated, "
                f"info), where info is a dict; got {reprlib.repr(result)}"
            )
        return self._make_time_step(*result)

    def _make_time_step(
        self,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        info: Mapping[str, object],
    ) -> TimeStep:
        if not isinstance(reward, float):
            reward = convert_to_float(reward, "the reward")
        if type(terminated) is not bool:
            terminated = bool(convert_to_float(terminated, "terminated", "a boolean"))
        if type(truncated) is not bool:
            truncated = bool(convert_to_float(truncated, "truncated", "a boolean"))
        if terminated:
            encoded_observation = self._observation_codec.encode_terminal(
                observation, self.previous_observation
            )
            if (
                encoded_observation is self.previous_observation
                or encoded_observation is self._observation_codec.placeholder_row
            ):
                observation = self._observation_codec.decode_row(encoded_observation)
        else:
            encoded_observation = self.previous_observation = (
                self._observation_codec.encode_observation(observation)
            )
        self.raw_observation = observation
        mask, raw_mask = self._action_codec.all_legal_mask, None
        # The mask is still needed after truncation, because values bootstrap from legal actions.
        if (self._may_have_mask or MASK_KEY in info) and not terminated:
            raw_mask = self._get_raw_mask(observation, info)
            mask = self._action_codec.encode_mask(raw_mask, is_final=truncated)
        if self._had_mask is not (raw_mask is not None) and not (terminated or truncated):
            if self._had_mask is not None:
                warnings.warn(INTERMITTENT_MASK_WARNING, stacklevel=1)
            self._had_mask = raw_mask is not None
        return TimeStep(
            encoded_observation,
            mask,
            0,
            (reward,),
            terminated,
            truncated and not terminated,
            extract_info_values(info, self._info_keys) if self._info_keys else None,
        )

    def _get_raw_mask(self, observation: object, info: Mapping[str, object]) -> object:
        """Returns the mask from `observation`, else from `info`, else from `action_masks`."""
        if (mask := get_observation_mask(observation)) is not None or (
            mask := info.get(MASK_KEY)
        ) is not None:
            return mask
        mask_attribute = (
            self.env.get_wrapper_attr(MASK_METHOD_NAME) if self._has_mask_method else None
        )
        return mask_attribute() if callable(mask_attribute) else mask_attribute
