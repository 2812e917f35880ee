"""Finds the algorithms that are compatible with an environment, by building each one."""

import json
import re
import shlex

from gymnasium import spaces

from plywise.agents import registry
from plywise.config.env_kwargs import is_exact_in_json
from plywise.config.run_config import RunConfig
from plywise.config.spec_resolution import resolve_for_spec
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import UnsupportedGameError, UsageError
from plywise.core.options import to_flag
from plywise.core.spec import Spec
from plywise.envs.factory import DETERMINISM_CHECK_EPISODES, EnvFactory
from plywise.envs.registry import EnvSource, needs_user_code
from plywise.tools.validation.determinism import SIMULATOR_HINT
from plywise.tools.validation.findings import has_constant_returns
from plywise.tools.validation.options import Finding
from plywise.tools.validation.random_rollout import RandomRollout, format_error

RESTORE_FAILED_REASON = "it plans in the environment, whose state cannot be restored"
RESTORE_UNTESTED_REASON = "it plans in the environment, and state restoration was not tested"
ALGORITHM_NAME_PATTERN = (
    rf"\b({'|'.join(path.rpartition(':')[2] for path in registry.ALGORITHMS.values())})\b"
)


def format_space(space: spaces.Space) -> str:
    """Formats `space` compactly, with only the minimum and maximum of a Box's bounds."""
    match space:
        case spaces.Box():
            return (
                f"Box({space.low.min():.4g}, {space.high.max():.4g}, {space.shape}, {space.dtype})"
            )
        case spaces.Dict():
            entries = (f"{key}: {format_space(subspace)}" for key, subspace in space.items())
            return f"Dict({', '.join(entries)})"
        case spaces.Tuple():
            return f"Tuple({', '.join(map(format_space, space))})"
    return " ".join(str(space).split())


def find_incompatibility(
    algorithm: str, env: str, env_kwargs: dict[str, object], spec: Spec
) -> str | None:
    """Returns the reason why `algorithm` rejects the environment with `spec`, or None."""
    try:
        requested_config = RunConfig.from_options(
            algorithm, env, {"env_kwargs": env_kwargs}, use_preset=True
        )
        config = resolve_for_spec(requested_config, spec)
        config.algorithm.build(spec).schedule(config.run_options.num_envs)
    except UsageError as error:
        if isinstance(error, UnsupportedGameError):
            return f"it {error.reason}, which tree search does not support"
        reason = str(error).replace(env, "the environment")
        for space in (spec.observation_space, spec.action_space):
            reason = reason.replace(str(space), format_space(space))
        # Drop the suggested fix and the algorithm name, so that equal reasons are grouped.
        return re.sub(ALGORITHM_NAME_PATTERN, "it", re.split(r"; (?!got)|\. ", reason)[0])
    return None


def check_state_restoration(
    env_factory: EnvFactory, source: EnvSource, env_kwargs: dict[str, object]
) -> Finding:
    """Checks that the environment's state can be cloned and restored, as planners require."""
    is_custom_vector_env = env_factory.batched_envs and needs_user_code(env_factory.name)
    if not (env_factory.is_simulator or is_custom_vector_env):
        return Finding("restoring", "untried", "the state was not cloned", SIMULATOR_HINT)
    try:
        if isinstance(env_factory.first_env, CompiledEnvironment):
            env_factory.make_simulator(DETERMINISM_CHECK_EPISODES)
        elif env_factory.spec.players > 1 or is_custom_vector_env:
            env_factory.make_simulator(1)
        else:
            # With `restorable`, an Atari id resolves to a different environment.
            with EnvFactory(source, env_kwargs, restorable=True) as restorable_factory:
                restorable_factory.make_simulator(1)
    except Exception as error:
        text, _, fix = format_error(error).partition(". A planner needs")
        # Only planners need restoration, so warn only if `clone_state` is implemented.
        has_clone_state = hasattr(env_factory.unwrapped_env, "clone_state")
        return Finding(
            "restoring",
            "warning" if has_clone_state else "note",
            text,
            fix and f"a planner needs{fix}",
        )
    return Finding("restoring", "ok", "a restored state reproduces the original transitions")


def suggest_train_command(
    algorithm: str, rollout: RandomRollout, env_kwargs: dict[str, object]
) -> str:
    """Returns a shell command or Python call that trains `algorithm`."""
    env_factory = rollout.env_factory
    options: dict[str, object] = {"env_kwargs": env_kwargs, "simulator": rollout.options.simulator}
    preset = registry.get_preset(algorithm, env_factory.name)
    supports_curiosity = "curiosity" in registry.resolve_algorithm_class(algorithm).get_names()
    options["curiosity"] = supports_curiosity and has_constant_returns(rollout) and not preset
    options = {name: value for name, value in options.items() if value}
    if env_factory.name.startswith("<") or not is_exact_in_json(env_kwargs):
        factory_name = env_factory.name.removeprefix("<factory ")[:-1].rpartition(".")[2]
        factory_name = factory_name if factory_name.isidentifier() else "make_env"
        factory_name = "envs" if env_factory.name.startswith("<instance") else factory_name
        arguments = [
            repr(algorithm),
            factory_name if env_factory.name.startswith("<") else repr(env_factory.name),
        ]
        return f"plywise.train({', '.join(arguments + [f'{n}={x!r}' for n, x in options.items()])})"
    command = ["plywise", "train", algorithm, env_factory.name]
    for name, value in options.items():
        command += [to_flag(name), *([] if value is True else [json.dumps(value)])]
    return shlex.join(command)
