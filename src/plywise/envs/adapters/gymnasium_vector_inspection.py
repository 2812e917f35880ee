"""Determines the conventions of a Gymnasium vector environment, without stepping it."""

from typing import Any, TypeIs

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers

from plywise.core.errors import UsageError
from plywise.envs.adapters.gymnasium_env import MASK_METHOD_NAME, reject_running_normalisation

VECTOR_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")
"""These identify a vector environment, because not every library subclasses `VectorEnv`."""


def is_vector_env(value: object) -> TypeIs[VectorEnv]:
    """Returns whether `value` is an instance with the interface of a Gymnasium `VectorEnv`."""
    if isinstance(value, VectorEnv):
        return True
    # Looked up statically first, because some wrappers forward or warn of unknown attributes.
    return (
        not isinstance(value, type)
        and "single_action_space" in dir(value)
        and all(hasattr(value, name) for name in VECTOR_ATTRIBUTES)
    )


def list_vector_layers(env: VectorEnv) -> list[VectorEnv]:
    """Returns `env` and every vector environment that it wraps, outermost first."""
    return [env, *list_vector_layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def find_vectoriser(env: VectorEnv) -> SyncVectorEnv | AsyncVectorEnv | None:
    """Returns the innermost layer of `env` if it consists of ordinary Gymnasium environments."""
    innermost = list_vector_layers(env)[-1]
    return innermost if isinstance(innermost, SyncVectorEnv | AsyncVectorEnv) else None


def _describe_env(env: VectorEnv) -> str:
    return f"the {type(env).__name__} of {env.num_envs} instances"


def validate_vector_env(env: VectorEnv) -> None:
    """Raises `UsageError` if `env` is incomplete, closed, or normalises by running statistics."""
    if missing_names := [name for name in VECTOR_ATTRIBUTES if not hasattr(env, name)]:
        raise UsageError(
            f"the vector environment {type(env).__name__} must define {', '.join(missing_names)}"
        )
    if getattr(env, "closed", False):
        raise UsageError(f"{_describe_env(env)} is closed; create a new one")
    if (batch_size := getattr(list_vector_layers(env)[-1], "batch_size", 0)) and (
        isinstance(batch_size, int) and batch_size < env.num_envs
    ):
        raise UsageError(
            f"{_describe_env(env)} steps asynchronously with batch_size={batch_size}; every step "
            f"must return all instances, so set batch_size={env.num_envs}"
        )
    for layer in list_vector_layers(env):
        if isinstance(layer, vector_wrappers.DictInfoToList):
            raise UsageError("remove the wrapper DictInfoToList: info must be a dict of arrays")
    reject_running_normalisation(list_vector_layers(env), vector_wrappers)
    if any(_get_instance_attributes(env, "update_running_mean")):
        raise UsageError(
            f"{_describe_env(env)} wraps them in NormalizeObservation or NormalizeReward, whose "
            "running statistics are not saved with the policy. Remove the wrapper, or set "
            "update_running_mean = False on it"
        )


def find_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Returns the autoreset mode that `env` declares, or raises `UsageError`."""
    *wrappers, innermost = list_vector_layers(env)
    inner_mode = (getattr(innermost, "metadata", None) or {}).get("autoreset_mode")
    # Several vector environments may share one `metadata` dict, so the attribute takes precedence.
    declared_mode = getattr(innermost, "autoreset_mode", inner_mode)
    if wrappers and (outer_mode := env.metadata.get("autoreset_mode")) not in (None, inner_mode):
        declared_mode = outer_mode
    try:
        mode = AutoresetMode(declared_mode)
    except ValueError:
        raise UsageError(
            f"cannot determine the autoreset mode of {_describe_env(env)}: "
            f"metadata['autoreset_mode'] is {declared_mode!r}; set it to NEXT_STEP, SAME_STEP or "
            "DISABLED of gymnasium.vector.AutoresetMode"
        ) from None
    has_pipes = isinstance(innermost, AsyncVectorEnv) and not innermost.shared_memory
    if has_pipes and mode is AutoresetMode.NEXT_STEP:
        raise UsageError(
            f"{_describe_env(env)} has shared_memory=False and the autoreset mode NEXT_STEP, with "
            "which Gymnasium's reset does not cancel a pending autoreset; pass shared_memory=True, "
            "or another autoreset_mode"
        )
    return mode


def _get_instance_attributes(env: VectorEnv, name: str) -> tuple[Any, ...]:
    """Returns the attribute `name` of each instance, or nothing unless all of them have it."""
    return vectoriser.get_attr(name) if (vectoriser := _find_owner(env, name)) else ()


def _find_owner(env: VectorEnv, name: str) -> SyncVectorEnv | AsyncVectorEnv | None:
    """Returns the vectoriser of `env` if each of its instances has the attribute `name`."""
    vectoriser = find_vectoriser(env)
    return vectoriser if vectoriser and all(vectoriser.call("has_wrapper_attr", name)) else None


def find_vector_time_limit(env: VectorEnv) -> int | None:
    """Returns an upper bound on the episode length of every instance, if `env` declares one."""
    if find_vectoriser(env):
        return max(_get_instance_attributes(env, "_max_episode_steps"), default=None)
    innermost = list_vector_layers(env)[-1]
    for owner in (innermost, getattr(innermost, "spec", None)):
        if isinstance(time_limit := getattr(owner, "max_episode_steps", None), int):
            return time_limit
    return None


def find_vector_attribute(env: VectorEnv, name: str) -> object:
    """Returns the attribute `name` of a layer of `env` or of its first instance, or else None."""
    for layer in list_vector_layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    return next(iter(_get_instance_attributes(env, name)), None)


def find_mask_owner(env: VectorEnv) -> VectorEnv | None:
    """Returns the layer that has `action_masks`, or else the vectoriser whose instances have it."""
    for layer in list_vector_layers(env):
        if hasattr(layer, MASK_METHOD_NAME):
            return layer
    return _find_owner(env, MASK_METHOD_NAME)
