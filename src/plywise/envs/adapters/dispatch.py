"""Selects the adapter for each kind of environment."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import gymnasium

from plywise.core.environment import CompiledEnvironment, Environment
from plywise.core.errors import UsageError
from plywise.core.optional_types import is_instance_of
from plywise.core.types import OptionValues
from plywise.envs.adapters.atari_env import AtariEnvironment, is_native_atari
from plywise.envs.adapters.gymnasium_env import GymnasiumEnvironment
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment
from plywise.envs.adapters.gymnasium_vector_inspection import is_vector_env
from plywise.envs.adapters.pettingzoo_aec import AecEnvironment
from plywise.envs.adapters.pettingzoo_parallel import PettingZooEnvironment
from plywise.envs.games.game import Game, GameSimulator
from plywise.envs.simulators.simulator_env import SimulatorEnv


class StatefulEnv(Protocol):
    """A Gymnasium, PettingZoo or vector environment, which holds the state of its episodes."""

    @property
    def unwrapped(self) -> object: ...

    def close(self) -> None: ...


def _get_host_adapter_class(
    raw_env: object,
) -> type[GymnasiumEnvironment | PettingZooEnvironment | AecEnvironment] | None:
    if isinstance(raw_env, gymnasium.Env):
        return GymnasiumEnvironment
    if is_instance_of(raw_env, "pettingzoo", "ParallelEnv"):
        return PettingZooEnvironment
    return AecEnvironment if is_instance_of(raw_env, "pettingzoo", "AECEnv") else None


def is_stateful(raw_env: object) -> TypeGuard[StatefulEnv]:
    """Returns whether `raw_env` holds episode state, so is one instance and must be closed."""
    return bool(_get_host_adapter_class(raw_env)) or is_vector_env(raw_env)


def _unpack_env_tuple(raw_env: object, name: str) -> tuple[Any, Any, Any]:
    """Returns (environment, parameters, parameter sampler), with None for each that is absent."""
    if not (isinstance(raw_env, tuple) and len(raw_env) in (2, 3)):
        return raw_env, None, None
    env, parameters, sample_parameters = (*raw_env, None)[:3]
    if not (sample_parameters is None or callable(sample_parameters)):
        raise UsageError(
            f"the third value that {name} returns must be a function from a key and the default "
            f"parameters to an episode's parameters, or None; got {sample_parameters!r}"
        )
    return env, parameters, sample_parameters


def make_adapter(
    raw_env: Any, name: str, kwargs: OptionValues, info_keys: Sequence[str], *, simulator: bool
) -> Environment:
    """Returns the adapter for `raw_env`, which the factory `name` created from `kwargs`."""

    def reject_info_keys(description: str) -> None:
        if info_keys:
            raise UsageError(f"log_info has no effect on {description}, which has no info dict")

    if isinstance(raw_env, CompiledEnvironment):
        reject_info_keys("a model")
        return raw_env
    if isinstance(raw_env, Game):
        reject_info_keys("a Game")
        return SimulatorEnv(GameSimulator(raw_env))
    if is_native_atari(raw_env):
        return AtariEnvironment(raw_env, kwargs, info_keys)
    if is_vector_env(raw_env):
        return GymnasiumVectorEnvironment(raw_env, simulator=simulator, info_keys=info_keys)
    if adapter_class := _get_host_adapter_class(raw_env):
        return adapter_class(raw_env, simulator=simulator, info_keys=info_keys)
    if "jaxmarl" in sys.modules and hasattr(raw_env, "step_env") and hasattr(raw_env, "agents"):
        from plywise.envs.adapters.jaxmarl_env import JaxMarlEnvironment

        return JaxMarlEnvironment(raw_env, info_keys)
    env, env_parameters, sample_parameters = _unpack_env_tuple(raw_env, name)
    if is_instance_of(env, "mujoco_playground", "MjxEnv"):
        from plywise.envs.adapters.playground_env import PlaygroundEnvironment

        if sample_parameters or not (env_parameters is None or callable(env_parameters)):
            raise UsageError(
                f"{name} must return a MuJoCo Playground environment, alone or in a pair with a "
                f"randomiser function; got {raw_env!r:.200}"
            )
        return PlaygroundEnvironment(env, info_keys, randomise=env_parameters)
    if hasattr(env, "step_env"):
        if env_parameters is None:
            env_parameters = getattr(env, "default_params", None)
        if hasattr(env_parameters, "max_timesteps") and not hasattr(env, "is_truncated"):
            from plywise.envs.adapters.craftax_env import CraftaxEnvironment

            return CraftaxEnvironment(env, env_parameters, info_keys, sample_parameters)
        if "gymnax" in sys.modules:
            from plywise.envs.adapters.gymnax_env import GymnaxEnvironment

            return GymnaxEnvironment(env, env_parameters, info_keys, sample_parameters)
    if is_instance_of(raw_env, "jumanji", "Environment"):
        from plywise.envs.adapters.jumanji_env import JumanjiEnvironment

        return JumanjiEnvironment(raw_env, info_keys)
    if is_instance_of(raw_env, "plywise.envs.adapters.jax_env", "JaxEnv"):
        from plywise.envs.adapters.jax_env import JaxEnvAdapter

        return JaxEnvAdapter(raw_env, info_keys)
    if is_instance_of(raw_env, "pgx", "Env"):
        from plywise.envs.adapters.pgx_env import PgxEnvironment

        reject_info_keys("a pgx game")
        return PgxEnvironment(raw_env)
    raise UsageError(
        f"{name} must return one environment of Gymnasium, PettingZoo, gymnax, JaxMARL, pgx, "
        "MuJoCo Playground, Jumanji or Craftax, a "
        f"plywise.Game or a plywise.JaxEnv; got {type(raw_env).__name__}"
    )
