"""Rejects the run options that contradict whether an algorithm trains online or offline."""

from collections.abc import Collection

from plywise.config.run_options import NO_ENV, RunOptions
from plywise.core.agent import Algorithm
from plywise.core.errors import OptionError, UnusedOptionError

OFFLINE_OPTIONS = ("updates", "holdout_fraction", "fqe_updates")
COLLECTION_OPTIONS = ("cluster", "overlap_learning", "log_info")
ENVIRONMENT_OPTIONS = (
    "until",
    "num_envs",
    "env_kwargs",
    "eval_env_kwargs",
    "eval_episodes",
    "workers",
    "step_timeout",
    "simulator",
)
"""In an offline run, these apply to the evaluation environment."""


def validate_offline_options(
    algorithm_class: type[Algorithm], env: str, options: RunOptions, explicit_names: Collection[str]
) -> None:
    """Raises `OptionError` if an option is missing or has no effect on `algorithm_class`."""
    if not algorithm_class.requirements.is_offline:
        options.reject_inactive_options(
            OFFLINE_OPTIONS, "on an online algorithm, whose budget is steps"
        )
        return
    if options.data is None:
        raise OptionError(
            "data",
            f"{algorithm_class.__name__} learns only from an offline dataset; pass one as data, as "
            "in --data logs.npz",
        )
    if "steps" in explicit_names:
        raise UnusedOptionError("steps", "in offline training, whose budget is updates")
    if options.updates is None:
        raise OptionError("updates", "updates must be an integer in offline training, got None")
    options.reject_inactive_options(COLLECTION_OPTIONS, "in offline training")
    if env != NO_ENV:
        return
    defaults = RunOptions().to_dict()
    for name in ENVIRONMENT_OPTIONS:
        if getattr(options, name) != defaults[name]:
            raise UnusedOptionError(name, "without an environment")
    if (
        options.fqe_updates == 0
        and options.eval_every != algorithm_class.run_defaults["eval_every"]
    ):
        raise UnusedOptionError("eval_every", "without an environment when fqe_updates is 0")
