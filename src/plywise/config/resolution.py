"""Resolves the arguments of `train` and an optional TOML file into a `RunConfig`."""

import difflib
import os
from pathlib import Path
from typing import Any

from plywise.agents import registry
from plywise.config.resume_command import format_cluster_flags
from plywise.config.run_config import RunConfig, add_config_line_context, fill_defaults, read_config
from plywise.config.run_options import CLUSTER_OPTIONS, CLUSTER_UPLOAD_OPTIONS, NO_ENV
from plywise.config.warm_start import read_warm_start_options
from plywise.core.errors import UsageError, attribute_errors_to, make_unknown_name_error
from plywise.core.options import UNSET, validate_option
from plywise.core.types import OptionValues
from plywise.envs.registry import EnvSource, get_env_name, needs_user_code
from plywise.storage.run_directory import RunDirectory, RunPath

MAX_SEEDS = 256


def get_stored_env_name(config: OptionValues, run_directory: RunDirectory) -> str:
    """Returns `config["env"]`. Raises `UsageError` if it is user code, or if there is none."""
    if (name := find_stored_env_name(config, run_directory)) is None:
        raise UsageError(
            f"{run_directory} was trained offline, without an environment; pass one with --env, "
            "or env= in Python"
        )
    return name


def get_optional_env_name(env: EnvSource | None) -> str:
    return NO_ENV if env is None else get_env_name(env)


def find_stored_env_name(config: OptionValues, run_directory: RunDirectory) -> str | None:
    """Returns `config["env"]`, if any. Raises `UsageError` if it would execute user code."""
    if needs_user_code(name := validate_option("env", config.get("env"), str)):
        raise UsageError(
            f"{run_directory} was trained on {name}, which is custom code; a run directory never "
            "executes code, so pass it again with --env, or env= in Python"
        )
    return None if name == NO_ENV else name


def drop_stored_cluster_options(
    config: OptionValues, overrides: OptionValues, run_directory: RunDirectory
) -> dict[str, object]:
    """Returns `config` without the stored cluster options that the user must specify again.

    A run directory is untrusted input, so it never determines which address to contact or which
    files to upload. Raises `UsageError` if `config` has a cluster and `overrides` does not.
    """
    if "cluster" not in config:
        return dict(config)
    if "cluster" not in overrides:
        raise UsageError(
            f"{run_directory} was trained on a cluster, and a stored cluster address is never "
            f"used automatically; pass{format_cluster_flags(config)} again, or --cluster none to "
            "run locally"
        )
    dropped_names = (
        ("workers", *CLUSTER_OPTIONS)
        if overrides["cluster"] in (None, UNSET)
        else CLUSTER_UPLOAD_OPTIONS
    )
    return {name: value for name, value in config.items() if name not in dropped_names}


def resolve_train_arguments(
    algorithm: Any,
    env: EnvSource | None,
    config_path: str | Path | None,
    out: RunPath | None,
    seeds: int | None,
    options: dict[str, object],
) -> tuple[EnvSource | None, RunConfig, RunPath | None, int | None]:
    """Returns the environment, run configuration, output directory and seed count for `train`.

    Arguments and `options` override the TOML file at `config_path`. Only an offline algorithm may
    have no environment.
    """
    file_options = read_config(Path(config_path)) if config_path else {}
    source_directory = RunDirectory(Path(config_path or "").parent)
    if (
        config_path
        and source_directory.has_run()
        and Path(config_path).name == source_directory.config_path.name
    ):
        env = env or find_stored_env_name(file_options, source_directory)
        file_options = drop_stored_cluster_options(
            fill_defaults(file_options), options, source_directory
        )
    arguments = {"algorithm": algorithm, "env": env, "out": out, "seeds": seeds}
    overridden_names = {*options, *(name for name, value in arguments.items() if value is not None)}
    with add_config_line_context(config_path, file_options.keys() - overridden_names):
        for name in arguments.keys() & file_options.keys():
            value = file_options.pop(name)
            if arguments[name] is None:
                arguments[name] = value if name == "seeds" else validate_option(name, value, str)
        algorithm, env, out, seeds = arguments.values()
        seeds = validate_option("seeds", seeds, int | None, low=1, high=MAX_SEEDS)
        env = None if env == NO_ENV else env
        if algorithm and (env or _resolve_class(algorithm).requirements.is_offline):
            return env, _resolve_config(algorithm, env, file_options, options), out, seeds
        for key in file_options:
            if difflib.get_close_matches(key, ["algorithm", "env", "environment"], cutoff=0.75):
                raise make_unknown_name_error("key", key, arguments)
    message_prefix = (
        f"{config_path} does not set {'env' if algorithm else 'algorithm'}; " if config_path else ""
    )
    raise UsageError(
        f"{message_prefix}specify an algorithm and an environment before any flag, as in: train "
        "ppo CartPole-v1"
    )


def _resolve_class(algorithm: object) -> Any:
    with attribute_errors_to("algorithm"):
        return registry.resolve_algorithm_class(
            algorithm if isinstance(algorithm, str | type) else type(algorithm)
        )


def _resolve_config(
    algorithm: Any,
    env: EnvSource | None,
    file_options: dict[str, object],
    options: dict[str, object],
) -> RunConfig:
    """Merges all option sources. An algorithm passed as an instance uses no preset."""
    use_preset, algorithm_class = isinstance(algorithm, str | type), _resolve_class(algorithm)
    overrides = file_options | ({} if use_preset else algorithm.to_dict()) | options
    if "her" in algorithm_class.get_names() and overrides.get("her") in (None, UNSET):
        # The environment or the stored run decides it, also for an algorithm instance.
        overrides.pop("her", None)
    inherited_options = None
    if isinstance(source_run := overrides.get("start_from"), str | os.PathLike):
        with attribute_errors_to("start_from"):
            inherited_options = read_warm_start_options(
                source_run, algorithm_class, get_optional_env_name(env)
            )
    return RunConfig.from_options(
        algorithm_class,
        get_optional_env_name(env),
        overrides,
        use_preset=use_preset,
        inherited_options=inherited_options,
    )
