"""Trains runs that differ only in their seeds, in vectorised batches or sequentially."""

import collections
import contextlib
import dataclasses
import logging
from typing import NamedTuple

import jax

from plywise.config.run_config import RunConfig
from plywise.core.errors import GoalMethodError, ReplayLostError, UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.envs.registry import EnvSource
from plywise.storage import system_info
from plywise.storage.fingerprints import check_network_fingerprint
from plywise.storage.run_directory import RunDirectory
from plywise.training.builder import TrainingComponents
from plywise.training.memory_check import count_bytes
from plywise.training.monitoring.metrics_logger import LoggingHooks
from plywise.training.offline.dataset import check_dataset_fingerprint
from plywise.training.seed_batches import Lane, assign_lane, select_batch
from plywise.training.signals import StopRequest
from plywise.training.trainer import Trainer, run_training_loop

MAX_REPLAY_FAILURES = 3
"""The number of remote replay actor failures, without a new checkpoint, that aborts a run."""

logger = logging.getLogger("plywise")


class Job(NamedTuple):
    """One seed to train, with its run directory."""

    run_directory: RunDirectory
    config: RunConfig
    is_new: bool = True
    """False if the caller has already locked `run_directory`."""
    seed_index: int = 0
    seed_count: int = 1
    """The number of seeds that were requested together, including finished ones."""


@apply_jax_settings
def run_jobs(jobs: list[Job], env: EnvSource | None, hooks: LoggingHooks) -> None:
    """Trains all `jobs`, restarting from the last checkpoint if a remote replay actor fails.

    They also restart there, without HER, if it was on by default and the goal methods are invalid.
    """
    failure_counts: collections.Counter = collections.Counter()
    with contextlib.ExitStack() as locks:
        pending_jobs = list(jobs)
        while pending_jobs:
            try:
                completed_indices = _run_next_batch(
                    pending_jobs, env, hooks, locks, bool(failure_counts)
                )
                pending_jobs = [
                    job for index, job in enumerate(pending_jobs) if index not in completed_indices
                ]
            except ReplayLostError:
                run_directory = pending_jobs[0].run_directory
                failure_counts[
                    checkpoint_key := (run_directory.path, *run_directory.list_checkpoints()[:1])
                ] += 1
                if failure_counts[checkpoint_key] >= MAX_REPLAY_FAILURES:
                    raise
                logger.warning("the replay actor was lost; resuming from the last checkpoint")
            except GoalMethodError as error:
                if any(map(_is_her_explicit, pending_jobs)):
                    raise UsageError(
                        f"{error}. Fix the environment, or disable hindsight experience replay "
                        "with --no-her (her=False)"
                    ) from error
                logger.warning("her is off from the last checkpoint on, because %s", error)
                pending_jobs = list(map(_disable_her, pending_jobs))
                failure_counts[GoalMethodError] += 1


def _is_her_explicit(job: Job) -> bool:
    """Returns whether `her` was set in the first invocation of `job`."""
    if job.run_directory.has_run():
        return "her" in (job.run_directory.read_explicit_options() or ())
    return "her" in job.config.overrides


def _disable_her(job: Job) -> Job:
    """Returns `job` with false as the default of `her`, and without its stored value."""
    overrides, inherited_options = (
        {name: value for name, value in options.items() if name != "her"}
        for options in (job.config.overrides, job.config.inherited_options)
    )
    config = dataclasses.replace(
        job.config,
        overrides=overrides,
        inherited_options=inherited_options,
        env_defaults={"her": False},
    )
    return job._replace(config=config)


def _run_next_batch(
    jobs: list[Job],
    env: EnvSource | None,
    hooks: LoggingHooks,
    locks: contextlib.ExitStack,
    is_recovering: bool,
) -> list[int]:
    """Runs the first job and those that can share its compiled program. Returns their indices."""
    compile_timer, stop_request = system_info.CompileTimer(), StopRequest()
    system_info.enable_compilation_cache()
    with contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(compile_timer.record_spans())
        components = TrainingComponents(
            jobs[0].config, env, exit_stack, is_recovering=is_recovering
        )
        # A resumed seed may have different options from a new one, if a default has changed.
        candidates = jobs if components.jax_collector else jobs[:1]
        records = [
            components.resolve_config(job.config.replace_seed(0)).to_record() for job in candidates
        ]
        lanes = {
            index: _get_lane(jobs[index], components)
            for index, record in enumerate(records)
            if record == records[0]
        }
        indices = [list(lanes)[index] for index in select_batch(list(lanes.values()))]
        for index in indices:
            run_directory, config, is_new, *_ = jobs[index]
            if not is_new:
                check_dataset_fingerprint(run_directory, components.fingerprints.get("dataset"))
            if is_new:
                components.load_dataset()
                components.load_warm_start()
                # Locking creates the directory, so it follows the validation of all inputs.
                locks.enter_context(run_directory.hold_lock())
                run_directory.require_unused()
                jobs[index] = jobs[index]._replace(is_new=False)
            elif (
                run_directory.has_run()
                and (stored_spec := run_directory.read_spec().to_json())
                != components.spec.to_json()
            ):
                raise UsageError(
                    f"{config.env} is not the environment that {run_directory} was trained on: "
                    f"its spec is {components.spec.to_json()}, and the stored spec is "
                    f"{stored_spec}"
                )
            stored_fingerprint = run_directory.read_fingerprints().get("network")
            check_network_fingerprint(
                stored_fingerprint, components.fingerprints["network"], run_directory
            )
        if not jobs[0].config.run_options.compile:
            exit_stack.enter_context(jax.disable_jit())
        trainers = [
            Trainer(
                components.resolve_config(jobs[index].config),
                components,
                jobs[index].run_directory,
                lanes[index],
                compile_timer,
                stop_request,
            )
            for index in indices
        ]
        run_training_loop(trainers, components, hooks, stop_request)
    return indices


def _get_lane(job: Job, components: TrainingComponents) -> Lane:
    """Returns the lane stored in the job's checkpoint, or else assigns one."""
    if not components.jax_collector:
        return Lane()
    if stored_lane := job.run_directory.read_checkpoint_metadata().get("lane"):
        return Lane(*stored_lane)
    seed_bytes = count_bytes((components.state_shapes.agent, components.state_shapes.replay))
    return assign_lane(
        job.seed_index, job.seed_count, seed_bytes, system_info.get_memory_capacity()
    )
