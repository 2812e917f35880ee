"""`tune`: validates its arguments, locks the study directory and runs the study."""

import contextlib
import dataclasses
import difflib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from plywise.agents import registry
from plywise.config.offline_warm_start import list_inherited_architecture_options
from plywise.config.resolution import resolve_train_arguments
from plywise.config.run_config import RunConfig, serialise_options
from plywise.config.run_options import RESUME_MUTABLE_OPTIONS, RunOptions
from plywise.core.errors import Stopped, UsageError, make_unknown_name_error, require_extra
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.options import UNSET
from plywise.envs.adapters.gymnasium_vector_inspection import is_vector_env
from plywise.envs.registry import EnvSource
from plywise.storage.run_directory import RunPath
from plywise.tools.reporting.run_loader import FQE_RETURN_KEY
from plywise.tools.signals import interrupt_on_termination
from plywise.tools.tuning.options import MUTABLE_TUNE_OPTIONS, TuneOptions
from plywise.tools.tuning.study_store import CODE_FINGERPRINT_KEY, StudyStore
from plywise.tools.tuning.trial_runner import TrialRunner
from plywise.tools.tuning.tuner import Tuner, TuneResult
from plywise.training.builder import TrainingComponents
from plywise.training.device_selection import start_backends

if TYPE_CHECKING:
    from plywise.tools.tuning.search_space import SearchSpaceSource

SCORE_NEUTRAL_OPTIONS = {*RESUME_MUTABLE_OPTIONS} - {
    "steps",
    "updates",
    "eval_every",
    "log_every",
    "competitive",
    "max_staleness",
}
"""Run options that do not affect scores, and may change when a study resumes."""


def tune(
    algorithm: str | None = None,
    env: EnvSource | None = None,
    *,
    out: RunPath | None = None,
    config: str | Path | None = None,
    space: "SearchSpaceSource | None" = None,
    extra_space: "SearchSpaceSource | None" = None,
    progress: bool = False,
    **options: Any,
) -> TuneResult:
    """Searches for the best hyperparameters of `algorithm`, storing the study in `out`.

    `options` are the fields of `TuneOptions`, and any options of `train`, which are fixed in all
    trials. `space` replaces the default search space, and `extra_space` extends it. The same call
    starts a study, resumes it, or returns its result if it is finished.
    """
    require_extra("tune", "tune", "optuna")
    tune_kwargs = {name: options.pop(name) for name in TuneOptions.get_names() if name in options}
    if not isinstance(algorithm, str | None):
        raise UsageError(
            "algorithm must be the name of a built-in algorithm, with its options as keyword "
            f"arguments; got {type(algorithm).__name__}"
        )
    for name in options.keys() - RunOptions.get_names():
        if difflib.get_close_matches(
            name, known_names := [*TuneOptions.get_names(), "space"], cutoff=0.82
        ):
            raise make_unknown_name_error("option", name, known_names)
    env, defaults, out, seeds = resolve_train_arguments(algorithm, env, config, out, None, options)
    if out is None:
        raise UsageError(
            "tune requires an output directory, as in: tune ppo CartPole-v1 --out studies/pole"
        )
    tune_kwargs.setdefault("seeds", seeds or TuneOptions.seeds)
    if env is None:
        tune_kwargs.setdefault("metric", FQE_RETURN_KEY)
    tune_options = TuneOptions(**tune_kwargs)
    if defaults.run_options.until is not None:
        raise UsageError(
            "until stops every successful run at the same score, so trials cannot be ranked; set "
            "steps instead, and objective=curve to favour fast learning"
        )
    if is_vector_env(env):
        raise UsageError(
            f"tune cannot use {defaults.env}, because trials require evaluations during training; "
            "pass a factory that returns a new vector environment on each call"
        )
    if not defaults.run_options.eval_episodes and tune_options.metric.startswith("eval/"):
        raise UsageError("trials cannot be scored with eval_episodes=0; increase it")
    start_backends(defaults.run_options.device, defaults.run_options.num_devices)
    return _run_study(env, defaults, out, tune_options, space, extra_space, progress=progress)


@apply_jax_settings
def _run_study(
    env: EnvSource | None,
    defaults: RunConfig,
    out: RunPath,
    tune_options: TuneOptions,
    space: "SearchSpaceSource | None",
    extra_space: "SearchSpaceSource | None",
    *,
    progress: bool,
) -> TuneResult:
    """Implements `tune`. `defaults` is the configuration of trial 0."""
    from plywise.tools.tuning import search_space as spaces
    from plywise.tools.tuning.sampler import TrialSampler

    algorithm, fixed_options = registry.get_algorithm_name(defaults.algorithm), defaults.overrides
    custom_space = {} if space is None else spaces.read_space(space, "space")
    custom_space |= {} if extra_space is None else spaces.read_space(extra_space, "extra_space")
    for name in custom_space.keys() & fixed_options.keys():
        raise UsageError(f"{name} is both a fixed option and in the search space; remove one")
    default_space = spaces.load_default_space(algorithm) if space is None else {}
    fixed_names = {*fixed_options, *list_inherited_architecture_options(defaults)}
    search_space = spaces.validate_space(
        algorithm,
        {name: value for name, value in default_space.items() if name not in fixed_names}
        | custom_space,
    )
    (study := StudyStore(out)).validate_directory()
    # Run the same validation as training, before any directory is created.
    with contextlib.ExitStack() as stack:
        (components := TrainingComponents(defaults, env, stack)).load_dataset()
    env_defaults = components.resolve_config(defaults).env_defaults
    defaults = dataclasses.replace(defaults, env_defaults=env_defaults)
    defaults = defaults.apply_spec_presets(components.spec)
    if changed_defaults := study.find_changed_defaults(defaults):
        fixed_options = changed_defaults | fixed_options
        defaults = dataclasses.replace(defaults, overrides=fixed_options)
        defaults = defaults.apply_spec_presets(components.spec)
    sampler = TrialSampler(defaults, components.spec, search_space, list(custom_space))
    if not sampler.space:
        raise UsageError("the search space is empty; fix fewer options, or pass another space")

    # Per-trial progress would add many lines to a log file, so it is shown only in a terminal.
    shows_trial_progress = progress and Console(stderr=True).is_interactive
    runner = TrialRunner(
        algorithm, env, fixed_options, defaults, tune_options, shows_trial_progress
    )
    record = defaults.to_record()
    # best.toml omits a callable `env`, which TOML cannot store, and the study's seed.
    saved_names = [
        "algorithm",
        *["env"] * isinstance(env, str),
        *(name for name in fixed_options if name != "seed"),
    ]
    saved_options = {name: record.get(name, UNSET) for name in saved_names}
    tuner = Tuner(study, sampler, runner, tune_options, saved_options, progress)
    settings = (
        record
        | serialise_options(tune_options.to_dict())
        | {"eval_every": runner.train_options["eval_every"]}
    )
    if network_fingerprint := components.fingerprints["network"]:
        settings["the network's fingerprint"] = f"{max(network_fingerprint, key=abs):.3g}"
    if dataset_fingerprint := components.fingerprints.get("dataset"):
        settings["the dataset's fingerprint"] = dataset_fingerprint
    if runner.fingerprint:
        settings[CODE_FINGERPRINT_KEY] = runner.fingerprint
    settings = {
        name: value
        for name, value in settings.items()
        if name not in (*MUTABLE_TUNE_OPTIONS, *SCORE_NEUTRAL_OPTIONS)
    }
    with study.directory.hold_lock(), interrupt_on_termination():
        study.load_or_create_record(
            settings | {f"the space of {name}": value for name, value in sampler.space.items()}
        )
        try:
            return tuner.confirm_winner(tuner.run_trials())
        except KeyboardInterrupt:
            finished_count = sum(trial.state != "running" for trial in study.trials)
            raise Stopped(
                f"stopped and saved after {finished_count} of {tune_options.trials} trials; to "
                "resume, repeat the command"
            ) from None
