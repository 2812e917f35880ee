"""Finds the methods of a goal-conditioned environment (the GoalEnv interface)."""

from collections.abc import Callable

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from plywise.core.goal_codec import GOAL_KEYS, has_matching_goal_spaces, list_missing_goal_keys
from plywise.core.goal_functions import REWARD_METHOD, TERMINATION_METHOD
from plywise.envs.adapters import gymnasium_vector_inspection as inspection

type GoalMethod = Callable[[object, object, dict[str, object]], object]
"""Takes `achieved_goal`, `desired_goal` and `info`."""
type GoalMethods = dict[str, GoalMethod]


def _list_method_owners(raw_env: object) -> list[object]:
    """Returns the objects on which to look for a method, in order of precedence."""
    env = raw_env[0] if isinstance(raw_env, tuple) else raw_env
    return _list_vector_owners(env) if inspection.is_vector_env(env) else [env]


def _list_vector_owners(env: VectorEnv) -> list[object]:
    layers: list[object] = [*inspection.list_vector_layers(env)]
    vectoriser = inspection.find_vectoriser(env)
    if vectoriser is None or any(hasattr(layer, REWARD_METHOD) for layer in layers):
        return layers
    if isinstance(vectoriser, SyncVectorEnv):
        return [vectoriser.envs[0]]
    # The instances are in other processes. `AsyncVectorEnv` reads their spaces in the same way.
    instance = vectoriser.env_fns[0]()
    instance.close()
    return [instance]


def _get_method(owner: object, name: str) -> GoalMethod | None:
    if isinstance(owner, gymnasium.Env) and owner.has_wrapper_attr(name):
        method = owner.get_wrapper_attr(name)
    else:
        method = getattr(owner, name, None)
    # Gymnasium-Robotics declares the methods abstract, but does not enforce an implementation.
    return method if callable(method) and not getattr(method, "__isabstractmethod__", 0) else None


def find_goal_methods(raw_env: object) -> GoalMethods:
    """Returns those of `compute_reward` and `compute_terminated` that `raw_env` has, by name."""
    return {
        name: method
        for owner in reversed(_list_method_owners(raw_env))
        for name in (REWARD_METHOD, TERMINATION_METHOD)
        if (method := _get_method(owner, name))
    }


def describe_missing_goal_interface(space: gymnasium.Space, methods: GoalMethods) -> str | None:
    """Returns what an environment with the observation `space` lacks for HER, or None."""
    requirements = []
    if missing_keys := list_missing_goal_keys(space):
        if isinstance(space, gymnasium.spaces.Dict):
            actual = f"the keys {list(space.spaces)}"
        else:
            actual = type(space).__name__
        requirements.append(f"a Dict observation with {' and '.join(missing_keys)} (got {actual})")
    elif isinstance(space, gymnasium.spaces.Dict) and not has_matching_goal_spaces(space):
        actual = " and ".join(str(space[key]) for key in GOAL_KEYS)
        requirements.append(f"equally shaped spaces for {' and '.join(GOAL_KEYS)} (got {actual})")
    if REWARD_METHOD not in methods:
        requirements.append(f"the method {REWARD_METHOD}(achieved_goal, desired_goal, info)")
    return ", and ".join(requirements) or None
