"""Registry of algorithms and their presets. Each algorithm is imported on first use."""

import dataclasses
import fnmatch
import inspect
import pkgutil
import tomllib
from importlib import resources
from typing import TYPE_CHECKING, Any

from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.options import Options

if TYPE_CHECKING:
    from plywise.core.spec import Spec

CUSTOM_ALGORITHM_PREFIX = "<algorithm "
"""Prefix of the name under which a run stores a user-defined algorithm."""

ALGORITHMS = {
    "muzero": "plywise.agents.tree_search.muzero:MuZero",
    "alphazero": "plywise.agents.tree_search.alphazero:AlphaZero",
    "pi-iw": "plywise.agents.width.pi_iw:PiIW",
    "pi-hiw": "plywise.agents.width.pi_iw:PiHIW",
    "a2c": "plywise.agents.on_policy.a2c:A2C",
    "ppo": "plywise.agents.on_policy.ppo:PPO",
    "trpo": "plywise.agents.on_policy.trpo:TRPO",
    "ddpg": "plywise.agents.off_policy.ddpg:DDPG",
    "td3": "plywise.agents.off_policy.td3:TD3",
    "sac": "plywise.agents.off_policy.sac:SAC",
    "flash-sac": "plywise.agents.off_policy.flash_sac:FlashSAC",
    "dqn": "plywise.agents.value_based.dqn:DQN",
    "pqn": "plywise.agents.value_based.pqn:PQN",
    "rpc": "plywise.agents.off_policy.rpc:RPC",
    "merlin": "plywise.agents.on_policy.merlin:MERLIN",
    "bc": "plywise.agents.offline.bc:BC",
    "iql": "plywise.agents.offline.iql:IQL",
    "td3-bc": "plywise.agents.offline.td3_bc:TD3BC",
    "pets": "plywise.agents.model_based.pets:PETS",
    "mbpo": "plywise.agents.model_based.mbpo:MBPO",
    "me-ppo": "plywise.agents.model_based.model_ensemble:MEPPO",
    "me-trpo": "plywise.agents.model_based.model_ensemble:METRPO",
    "maddpg": "plywise.agents.multi_agent.algorithms:MADDPG",
    "matd3": "plywise.agents.multi_agent.algorithms:MATD3",
    "masac": "plywise.agents.multi_agent.algorithms:MASAC",
    "mad3pg": "plywise.agents.multi_agent.algorithms:MAD3PG",
}


def resolve_algorithm_class(algorithm: str | type) -> Any:
    """Returns the options class for the name `algorithm`, or validates a user-defined class."""
    if isinstance(algorithm, type):
        if not (issubclass(algorithm, Options) and hasattr(algorithm, "build")):
            raise UsageError(
                "algorithm must be a name, an options object such as plywise.PPO(), or a subclass "
                f"of plywise.extend.LearningOptions with a build method; got {algorithm.__name__}"
            )
        # A default or option() that is not a dataclass field would be silently ignored.
        defaults = {field.name: field.default for field in dataclasses.fields(algorithm)}
        for name, value in inspect.getmembers(algorithm):
            if isinstance(value, dataclasses.Field) or defaults.get(name, value) is not value:
                raise UsageError(
                    f"{algorithm.__name__}.{name} requires a type annotation, and its class "
                    "requires the decorator @dataclass(frozen=True, kw_only=True)"
                )
        return algorithm
    if algorithm.startswith(CUSTOM_ALGORITHM_PREFIX):
        raise UsageError(
            f"the custom {algorithm[1:-1]} is required, but saved files do not store code; "
            "pass it again as algorithm=... or --algorithm file.py:Class"
        )
    if algorithm not in ALGORITHMS:
        raise make_unknown_name_error("algorithm", algorithm, ALGORITHMS)
    return pkgutil.resolve_name(ALGORITHMS[algorithm])


def get_algorithm_name(algorithm: object) -> str:
    """Returns the registered or custom name of `algorithm`, an options instance or class."""
    options_class = algorithm if isinstance(algorithm, type) else type(algorithm)
    names_by_path = {import_path: name for name, import_path in ALGORITHMS.items()}
    return names_by_path.get(
        f"{options_class.__module__}:{options_class.__name__}",
        f"{CUSTOM_ALGORITHM_PREFIX}{options_class.__name__}>",
    )


def resolve_stored_class(name: str, algorithm: object) -> Any:
    """Returns the options class of a stored run whose algorithm is called `name`.

    `algorithm` is the caller's options instance or class, which a custom algorithm requires. Raises
    `UsageError` if it does not match `name`.
    """
    if algorithm is None:
        return resolve_algorithm_class(name)
    options_class = resolve_algorithm_class(
        algorithm if isinstance(algorithm, type) else type(algorithm)
    )
    if (actual_name := get_algorithm_name(options_class)) != name:
        raise UsageError(f"this run's algorithm is {name}, got {actual_name}")
    return options_class


def load_presets(name: str) -> dict[str, dict[str, object]]:
    """Returns the presets of the algorithm `name`.

    Each key is an environment category, an environment name, or glob patterns joined by `|`.
    """
    preset_file = resources.files("plywise.agents") / "presets" / f"{name}.toml"
    return tomllib.loads(preset_file.read_text(encoding="utf-8")) if name in ALGORITHMS else {}


def merge_candidate_presets(name: str, env: str) -> dict[str, object]:
    """Returns the options of all presets that could apply to `env` before its spec is known."""
    category_presets = (preset for key, preset in load_presets(name).items() if key.startswith("<"))
    return {
        option_name: value for preset in category_presets for option_name, value in preset.items()
    } | get_preset(name, env)


def _get_env_category(spec: Spec) -> str:
    from plywise.networks.image_encoder import ImageSpec

    if spec.players > 1:
        return "<game>"
    return "<pictures>" if ImageSpec.find_all(spec.observations, "auto") else ""


def get_preset(name: str, env: str, spec: Spec | None = None) -> dict[str, object]:
    """Returns the preset that matches the name `env`, merged over that of the `spec` category."""
    presets = load_presets(name)
    matching_presets = (
        preset
        for key, preset in presets.items()
        if any(fnmatch.fnmatchcase(env, pattern) for pattern in key.split("|"))
    )
    return (presets.get(_get_env_category(spec), {}) if spec else {}) | next(matching_presets, {})
