"""Creates the environments in MuJoCo Playground's registry, without any download."""

import contextlib
import io
import shlex
import sys
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict
from mujoco_playground import MjxEnv, dm_control_suite, registry
from mujoco_playground._src import mjx_env

from plywise.core.errors import UsageError, make_unknown_name_error
from plywise.core.options import validate_option
from plywise.envs.adapters.playground_env import WARP_MESSAGE, ModelRandomiser

DOWNLOAD_CODE = "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"

registered_envs: tuple[str, ...] = registry.ALL_ENVS


def _require_assets(name: str) -> None:
    """Raises `UsageError` if `registry.load(name)` would clone MuJoCo Menagerie."""
    if name not in dm_control_suite.ALL_ENVS and not mjx_env.MENAGERIE_PATH.exists():
        raise UsageError(
            f"playground/{name} requires MuJoCo Menagerie in {mjx_env.MENAGERIE_PATH}, and plywise "
            "downloads nothing. To clone it from github.com, run: "
            + shlex.join([sys.executable, "-c", DOWNLOAD_CODE])
        )


def _flatten_mapping(mapping: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Returns the leaves of the nested `mapping` by dotted name."""
    leaves: dict[str, object] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            leaves |= _flatten_mapping(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def _make_config(name: str, overrides: Mapping[str, object]) -> ConfigDict:
    config, overrides = registry.get_default_config(name), _flatten_mapping(overrides)
    known_names = [*_flatten_mapping(config.to_dict()), "domain_randomisation", "privileged_keys"]
    for key in overrides:
        if key not in known_names:
            raise make_unknown_name_error(f"env_kwargs entry of {name}:", key, known_names)
    config.update_from_flattened_dict({"impl": "jax"} | overrides)
    if config.impl != "jax" or config.get("vision"):
        cause = f"impl={config.impl!r}" if config.impl != "jax" else "vision, which requires Warp"
        raise UsageError(f"playground/{name} is configured with {cause}, but {WARP_MESSAGE}")
    return config


def _get_randomiser(name: str) -> ModelRandomiser:
    # The registry prints a message for each name without a randomiser.
    with contextlib.redirect_stdout(io.StringIO()):
        randomisers = {x: registry.get_domain_randomizer(x) for x in registered_envs}
    if randomiser := randomisers[name]:
        return randomiser
    raise UsageError(
        f"domain_randomisation is true, but Playground has no randomiser for {name}; return "
        "(environment, randomiser) from a factory, or choose from "
        + ", ".join(filter(randomisers.get, randomisers))
    )


def make_playground(
    name: str,
    /,
    domain_randomisation: bool = False,
    privileged_keys: Sequence[str] | None = None,
    **overrides: object,
) -> tuple[MjxEnv, ModelRandomiser | None]:
    """Returns the environment `name`, and its registered randomiser if `domain_randomisation`.

    `overrides` replace entries of the default configuration, as nested mappings or by dotted name.
    `privileged_keys` replaces the default, which is `privileged_state` if the task observes it.
    """
    is_randomised = validate_option("domain_randomisation", domain_randomisation, bool)
    randomiser = _get_randomiser(name) if is_randomised else None
    config = _make_config(name, overrides)
    _require_assets(name)
    env = registry.load(name, config)
    env.privileged_keys = privileged_keys
    return env, randomiser
