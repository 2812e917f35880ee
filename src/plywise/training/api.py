"""The `train` and `resume` entry points, which lock a run directory and start training."""

import contextlib
import dataclasses
import functools
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from plywise.agents import registry
from plywise.config.env_kwargs import decode_env_kwargs, is_same_argument
from plywise.config.resolution import (
    drop_stored_cluster_options,
    find_stored_env_name,
    get_optional_env_name,
    resolve_train_arguments,
)
from plywise.config.resume_validation import has_all_files, read_progress, read_verified_config
from plywise.config.run_config import RunConfig, fill_defaults, format_differences, read_config
from plywise.config.run_options import (
    ENV_KWARGS_OPTIONS,
    PRESET_RUN_OPTIONS,
    USER_CODE_OPTIONS,
    get_mutable_options,
)
from plywise.config.scaling import MAX_UNSCALED_ENVS, SCALED_RUN_OPTIONS
from plywise.core.agent import Algorithm
from plywise.core.errors import Stopped, UsageError
from plywise.core.options import USER_OBJECT_PREFIX, validate_option
from plywise.core.types import JsonObject
from plywise.envs.registry import EnvSource, is_same_env_source
from plywise.inference.policy import Policy, load
from plywise.storage import atomic_files
from plywise.storage.fingerprints import compute_environment_fingerprint
from plywise.storage.metrics_file import MetricsRow, read_rows
from plywise.storage.run_directory import RunDirectory, RunPath
from plywise.training.device_selection import restore_device_options, start_backends
from plywise.training.jobs import Job, run_jobs
from plywise.training.monitoring.metrics_logger import Callback, LoggingHooks
from plywise.training.offline.dataset import OfflineDataset, check_dataset_fingerprint

logger = logging.getLogger("plywise")


class Run:
    """A read-only view of a run directory, as returned by `train` and `resume`."""

    def __init__(self, path: RunPath):
        self._run_directory = RunDirectory.open_existing(path)
        self.path = self._run_directory.display_path
        self._functions: dict[str, Any] = {}

    def __fspath__(self) -> str:
        return str(self._run_directory.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def policy(self) -> Policy:
        """The best evaluated policy, as returned by `load`."""
        return load(self._run_directory.path, **self._functions)

    @property
    def config(self) -> dict[str, object]:
        """All resolved options, from config.toml."""
        return read_config(self._run_directory.config_path)

    @property
    def summary(self) -> JsonObject:
        return atomic_files.read_json(self._run_directory.summary_path)

    @property
    def history(self) -> list[MetricsRow]:
        """The rows of metrics.jsonl."""
        return read_rows(self._run_directory.metrics_path)


@overload
def train(
    algorithm: str | Algorithm | type | None = None,
    env: EnvSource | None = None,
    *,
    seeds: None = None,
    **options: Any,
) -> Run: ...


@overload
def train(
    algorithm: str | Algorithm | type | None = None,
    env: EnvSource | None = None,
    *,
    seeds: int,
    **options: Any,
) -> list[Run]: ...


def train(
    algorithm: str | Algorithm | type | None = None,
    env: EnvSource | None = None,
    *,
    config: str | Path | None = None,
    out: RunPath | None = None,
    seeds: int | None = None,
    resume: bool = False,
    progress: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    **options: Any,
) -> Run | list[Run]:
    """Trains `algorithm` on `env`, in the directory `out` or a new one under `runs/`.

    An offline algorithm trains on the option `data`. It uses `env`, if any, only to evaluate.

    `options` are run options and algorithm options. They override the TOML file `config`, which
    overrides the preset, which overrides the defaults. An algorithm instance uses no preset.

    With `resume`, the same call starts the run, continues it, or returns it if it has finished.
    With `seeds`, it trains that many consecutive seeds from `seed`, each in a subdirectory of
    `out`. Each of `callbacks` is called with every metrics row and the policy, and can return True
    to stop the run.
    """
    env, run_config, out, seeds = resolve_train_arguments(
        algorithm, env, config, out, seeds, options
    )
    if resume and out is None:
        raise UsageError("resume requires `out`, the run directory to start or continue")
    hooks = LoggingHooks.from_arguments(progress, callbacks)
    runs = train_runs(run_config, env, out, seeds, hooks, resume=resume)
    return runs[0] if seeds is None else runs


def train_runs(
    run_config: RunConfig,
    env: EnvSource | None,
    out: RunPath | None,
    seeds: int | None,
    hooks: LoggingHooks,
    *,
    resume: bool,
) -> list[Run]:
    """Implements `train` for resolved arguments. Returns one run per seed."""
    algorithm_name = registry.get_algorithm_name(run_config.algorithm)
    with contextlib.ExitStack() as locks:
        run_directory = (
            RunDirectory(out)
            if out
            else locks.enter_context(
                RunDirectory.reserve_unique(algorithm_name, run_config.task_name)
            )
        )
        requested_jobs = [Job(run_directory, run_config)]
        if seeds is not None:
            run_directory.require_unused(allow_seed_directories=True)
            indexed_seeds = enumerate(
                range(run_config.run_options.seed, run_config.run_options.seed + seeds)
            )
            requested_jobs = [
                Job(
                    run_directory.get_seed_directory(seed),
                    run_config.replace_seed(seed),
                    True,
                    index,
                    seeds,
                )
                for index, seed in indexed_seeds
            ]
        jobs = []
        for job in requested_jobs:
            if job.run_directory.has_run():
                locks.enter_context(job.run_directory.hold_lock())
            if not (resume and job.run_directory.has_run()):
                job.run_directory.require_unused()
                jobs.append(job)
                continue
            stored_config = read_verified_config(RunDirectory.open_existing(job.run_directory.path))
            job = job._replace(config=_apply_stored_defaults(job, stored_config))
            job = _keep_stored_kwargs(job, stored_config, is_strict=True)
            if _needs_resume(job, stored_config, env):
                jobs.append(job._replace(is_new=False))
        start_backends(run_config.run_options.device, run_config.run_options.num_devices)
        try:
            run_jobs(jobs, env, hooks)
        except Stopped:
            if seeds is None:
                raise
            resume_flags = f"--out {shlex.quote(str(run_directory))} --resume"
            raise Stopped(
                f"stopped and saved; to continue, repeat the command with {resume_flags}"
            ) from None
    return [_open_run(job) for job in requested_jobs]


def resume(
    run: RunPath,
    *,
    env: EnvSource | None = None,
    progress: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    **options: object,
) -> Run:
    """Continues `run` from its newest valid checkpoint. The option `steps` is the new total.

    If `steps` is passed for a run that has reached `until`, training continues past that target.
    An offline run takes `updates` instead, and `data` if its dataset has moved or was in memory.
    """
    run_directory = RunDirectory.open_existing(run)
    with run_directory.hold_lock():
        stored_config = read_verified_config(run_directory)
        env = env or find_stored_env_name(stored_config, run_directory)
        env_name, has_new_total = (
            get_optional_env_name(env),
            bool(options.keys() & {"steps", "updates"}),
        )
        config = drop_stored_cluster_options(stored_config, options, run_directory)
        algorithm_name = validate_option("algorithm", config.pop("algorithm", None), str)
        stored_env_name = str(config.pop("env", None))
        if stored_env_name != env_name and is_same_env_source(stored_env_name, env_name):
            logger.warning("%s replaces %s in %s", env_name, stored_env_name, run_directory)
            stored_config["env"] = env_name
        if has_new_total and read_progress(run_directory).get("reached"):
            config.pop("until", None)
        algorithm_class = registry.resolve_stored_class(
            algorithm_name, options.pop("algorithm", None)
        )
        config = algorithm_class.get_previous_defaults() | config
        options |= restore_device_options(config, options)
        run_config = RunConfig.from_options(
            algorithm_class, env_name, config | options, use_preset=False
        )
        job = _keep_stored_kwargs(
            Job(run_directory, run_config, is_new=False), stored_config, is_strict=False
        )
        if _needs_resume(job, stored_config, env, has_explicit_steps=has_new_total):
            run_jobs([job], env, LoggingHooks.from_arguments(progress, callbacks))
    return _open_run(job)


def _apply_stored_defaults(job: Job, stored_config: dict[str, object]) -> RunConfig:
    """Returns `job.config` with the stored value of each option that was not set explicitly.

    Defaults and presets may have changed since the run started.
    """
    run_config, overrides = job.config, job.config.overrides
    if run_config.run_options.cluster or "cluster" in stored_config:
        # Unless set explicitly, `num_envs` was derived from the first invocation's worker count.
        overrides = {"num_envs": stored_config.get("num_envs")} | overrides
    device_options = restore_device_options(stored_config, overrides)
    default_names = {*run_config.algorithm.to_dict(), *PRESET_RUN_OPTIONS}
    if validate_option("num_envs", stored_config.get("num_envs", 1), int) > MAX_UNSCALED_ENVS:
        default_names |= {*SCALED_RUN_OPTIONS}
    default_names -= set(job.run_directory.read_explicit_options() or ())
    stored_defaults = {
        name: value
        for name, value in (run_config.algorithm.get_previous_defaults() | stored_config).items()
        if name in default_names and not str(value).startswith(USER_OBJECT_PREFIX)
    }
    return dataclasses.replace(
        run_config,
        run_options=dataclasses.replace(run_config.run_options, **device_options),
        overrides=overrides | device_options,
        inherited_options=run_config.inherited_options | stored_defaults,
    )


def _keep_stored_kwargs(job: Job, stored_config: dict[str, object], *, is_strict: bool) -> Job:
    """Returns `job` with the stored serialisation of the environment arguments that match it."""
    serialised_kwargs = dict(job.config.serialised_kwargs)
    is_same = functools.partial(
        is_same_argument,
        is_stored_as_json=job.run_directory.read_explicit_options() is None,
        is_strict=is_strict,
    )
    for name in ENV_KWARGS_OPTIONS:
        stored_kwargs, requested_kwargs = (
            decode_env_kwargs(stored_config.get(name, {}), name),
            getattr(job.config.run_options, name),
        )
        if stored_kwargs.keys() == requested_kwargs.keys() and all(
            is_same(stored_kwargs[key], requested_kwargs[key]) for key in stored_kwargs
        ):
            serialised_kwargs[name] = stored_kwargs
    return job._replace(config=dataclasses.replace(job.config, serialised_kwargs=serialised_kwargs))


def _needs_resume(
    job: Job,
    stored_config: dict[str, object],
    env: EnvSource | None,
    *,
    has_explicit_steps: bool = False,
) -> bool:
    """Returns whether the run has steps left to train or files to rewrite.

    Raises `UsageError` if `job.config` is incompatible with `stored_config`.
    """
    run_config = job.config.apply_spec_presets(job.run_directory.read_spec())
    run_directory, options, requested_config = (
        job.run_directory,
        run_config.run_options,
        run_config.to_record(),
    )
    mapping_names = [name for name, value in requested_config.items() if isinstance(value, dict)]
    stored_config = fill_defaults(stored_config, type(run_config.algorithm))
    stored_config = stored_config | {
        name: decode_env_kwargs(stored_config.get(name, {}), name) for name in mapping_names
    }
    mutable_names, budget_name = get_mutable_options(stored_config), options.budget_name
    if differences := format_differences(stored_config, requested_config, mutable_names):
        raise UsageError(
            f"{run_directory} contains a run with different options: {differences}. "
            f"Start a new run, or change only {', '.join(mutable_names)}"
        )
    summary = read_progress(run_directory)
    completed_steps = summary.get("steps", 0)
    has_reached_target = summary.get("reached") and summary.get("until") == options.until
    is_finished = summary.get("finished") and (
        has_reached_target or completed_steps >= options.steps
    )
    # `completed_steps` can exceed the stored total, as it is rounded up to complete iterations.
    if (
        has_explicit_steps or not is_finished
    ) and completed_steps > options.steps != stored_config.get(budget_name):
        raise UsageError(
            f"{budget_name} is the new total, and {run_directory} has already taken "
            f"{completed_steps:,}; got {options.steps:,}"
        )
    if not (is_finished and has_all_files(run_directory)):
        return True
    if run_config.algorithm.requirements.is_offline:
        dataset = OfflineDataset(options, run_directory.read_spec() if env else None)
        check_dataset_fingerprint(run_directory, dataset.fingerprint)
    stored_fingerprint = run_directory.read_fingerprints().get("environment")
    if (
        env
        and stored_fingerprint
        and stored_fingerprint != (compute_environment_fingerprint(env) or stored_fingerprint)
    ):
        logger.warning(
            "%s finished with a different version of this environment's code, to which its "
            "scores refer; increase steps to continue training, or start a new run",
            run_directory,
        )
    return False


def _open_run(job: Job) -> Run:
    """Returns the `Run` of `job`, with the user code that is required to load its policy."""
    run, values = Run(job.run_directory.path), job.config.algorithm.to_dict()
    run.path, values["algorithm"] = job.run_directory.display_path, type(job.config.algorithm)
    run._functions = {name: values[name] for name in USER_CODE_OPTIONS if values.get(name)}
    return run
