"""The `record` entry point."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.status import Status

from plywise.config.run_options import pop_user_code_options
from plywise.core.errors import UnusedOptionError, UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.prng import Stream, derive_long_seed
from plywise.core.types import OptionValues
from plywise.envs.registry import EnvSource
from plywise.evaluation.api import get_instance_limit, open_evaluator, resolve_evaluation_env
from plywise.evaluation.function_policy import RANDOM_POLICY
from plywise.evaluation.results import EvaluationOptions
from plywise.inference.policy import Policy, load
from plywise.storage.run_directory import RunPath
from plywise.tools.recording.episode_recorder import record_episodes
from plywise.tools.recording.options import RecordOptions
from plywise.tools.recording.output import DatasetOutput
from plywise.tools.signals import interrupt_on_termination

MIN_STEPS_PER_INSTANCE = 4000
"""Limits the default `num_envs`, because the last batch's surplus episodes are discarded."""


@dataclasses.dataclass(frozen=True)
class Recording:
    out: str
    """The value of `data` that reads the dataset."""
    path: Path
    """The NPZ file, or the directory of the Minari dataset."""
    returns: list[float]
    lengths: list[int]


@apply_jax_settings
def record(
    policy: Policy | Callable[..., object] | RunPath,
    env: EnvSource | None = None,
    *,
    out: str | os.PathLike[str],
    latest: bool = False,
    env_kwargs: OptionValues | str | None = None,
    progress: bool = False,
    **options: Any,
) -> Recording:
    """Records episodes of `policy` on `env` as an offline dataset: FILE.npz or minari/NAME-v0.

    `policy` is a policy, a function from an observation to an action, "random", or a run directory,
    whose evaluation environment is the default for `env`. `options` are the fields of
    `RecordOptions`, and any custom code that the run was trained with.
    """
    run = policy if isinstance(policy, str | os.PathLike) and policy != RANDOM_POLICY else None
    user_code = pop_user_code_options(options)
    record_options = RecordOptions(**options)
    max_num_envs = EvaluationOptions.num_envs
    if run is not None:
        env, env_kwargs = resolve_evaluation_env(run, env, env_kwargs)
        max_num_envs = get_instance_limit(run, env) or max_num_envs
        policy = load(run, "latest" if latest else "best", **user_code)
    elif latest or user_code:
        raise UnusedOptionError(next(iter(user_code), "latest"), "without a run directory")
    if env is None:
        raise UsageError("record requires env, unless the policy is a run directory")
    if callable(policy):
        record_options.reject_inactive_options(
            ["num_envs"], "on a function, which runs one episode at a time"
        )
    output = DatasetOutput(out, overwrite=record_options.overwrite)
    evaluation_options = _make_evaluation_options(record_options, max_num_envs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(interrupt_on_termination())
        evaluator, player = stack.enter_context(
            open_evaluator(policy, env, env_kwargs, None, evaluation_options)  # type: ignore[arg-type]
        )
        spec = evaluator.env_factory.spec
        if spec.agents or spec.players > 1:
            raise UsageError(
                f"a dataset holds the episodes of one agent, but {evaluator.env_factory.name} has "
                f"{len(spec.agents) or spec.players}"
            )
        status = Status("recording", console=Console(stderr=True))
        if progress:
            stack.enter_context(status)
        episodes = record_episodes(
            evaluator,
            player,
            # A policy that is trained on these episodes must not be evaluated on the same ones.
            derive_long_seed(record_options.seed, Stream.COLLECTION),
            episode_limit=evaluation_options.episodes,
            step_limit=record_options.steps or sys.maxsize,
            on_step=lambda step_count: status.update(f"recorded {step_count:,} steps"),
        )
        status.update(f"writing {output.name}")
        output.write_episodes(episodes, spec)
    return Recording(
        output.name,
        output.path,
        [float(episode.rewards.sum(dtype=np.float64)) for episode in episodes],
        [len(episode.rewards) for episode in episodes],
    )


def _make_evaluation_options(options: RecordOptions, max_num_envs: int) -> EvaluationOptions:
    """Every episode has at least one step, so `steps` is also an upper bound of the episodes."""
    if options.steps:
        max_num_envs = min(max_num_envs, options.steps // MIN_STEPS_PER_INSTANCE)
    values = {name: x for name, x in options.to_dict().items() if hasattr(EvaluationOptions, name)}
    values["episodes"] = options.episodes or options.steps
    values["num_envs"] = options.num_envs or max(1, max_num_envs, options.workers)
    return EvaluationOptions(**values)
