"""Initialises a run with the weights and options of another run (`start_from`)."""

import functools
import logging
from collections.abc import Callable

import jax
import numpy as np

from plywise.agents import registry
from plywise.agents.offline.actor_transfer import ACTOR_TRANSFERS
from plywise.config.offline_warm_start import (
    is_actor_transfer,
    load_offline_actor,
    read_transfer_options,
)
from plywise.config.resume_validation import read_verified_config
from plywise.config.run_options import RunOptions
from plywise.core import pytree
from plywise.core.agent import Agent, AgentState, Algorithm
from plywise.core.agent_protocols import SupportsPartialTransfer
from plywise.core.errors import UsageError
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.maths.schedules import MAX_STEPS
from plywise.storage import atomic_files, schema
from plywise.storage.migrations import migrate_arrays
from plywise.storage.run_directory import RunDirectory, RunPath

type WarmStart = Callable[[AgentState], AgentState]
"""Maps a newly initialised state to the one that training starts from."""

STEP_COUNTER_PATH = f"{schema.AGENT}/policy/steps"

logger = logging.getLogger("plywise")


def read_warm_start_options(
    run: RunPath, algorithm_class: type[Algorithm], env: str
) -> dict[str, object]:
    """Returns the algorithm options of `run`, which its weights depend on.

    Raises `UsageError` unless `run` was trained with that algorithm, or has an actor for it.
    """
    run_directory = RunDirectory.open_existing(run)
    config, algorithm = (
        read_verified_config(run_directory),
        registry.get_algorithm_name(algorithm_class),
    )
    if is_actor_transfer(config, algorithm):
        preset = registry.get_preset(algorithm, env, run_directory.read_spec())
        return read_transfer_options(run_directory, algorithm, preset)
    if (stored_algorithm := config.get("algorithm")) != algorithm:
        hint = (
            f"; only {' and '.join(ACTOR_TRANSFERS)} can start from another algorithm's offline run"
        )
        raise UsageError(
            f"start_from requires a run of {algorithm}, but {run_directory} is a run of "
            f"{stored_algorithm}{hint * ('updates' in config)}"
        )
    # `demonstration_fraction` belongs to the run option `data`.
    excluded_names = ("algorithm", "env", "demonstration_fraction", *RunOptions.get_names())
    options = algorithm_class.get_previous_defaults() | config
    return {name: value for name, value in options.items() if name not in excluded_names}


def load_warm_start(run: RunPath, agent: Agent, spec: Spec, template: AgentState) -> WarmStart:
    """Reads `run`. Raises `UsageError` if its weights do not suit `agent`."""
    run_directory, algorithm = RunDirectory.open_existing(run), agent.options
    load_weights: WarmStart
    # A step counter at the end of the warm-up skips random actions and restarts the schedules. It
    # is at least 1, because at 0 a running mean would discard the scale that the critics were
    # trained with.
    steps = min(max(1, algorithm.to_dict().get("warmup_steps", 0)), MAX_STEPS)
    counters: pytree.Arrays = {STEP_COUNTER_PATH: np.array(steps, np.int32)}
    if is_actor_transfer(
        read_verified_config(run_directory), registry.get_algorithm_name(algorithm)
    ):
        load_weights = load_offline_actor(run_directory, algorithm, spec, template)
    else:
        arrays = _load_matching_arrays(run_directory, agent, spec, template)
        load_weights = functools.partial(_replace_arrays, arrays)
        if STEP_COUNTER_PATH not in arrays:
            # A model-based agent does not transfer its counter, and repeats its warm-up.
            counters = {}

    def apply_warm_start(state: AgentState) -> AgentState:
        state = _replace_arrays(counters, load_weights(state))
        return jax.device_put(jax.tree.map(np.array, state), may_alias=False)

    return apply_warm_start


def _is_optimizer_state(node: object) -> bool:
    return type(node).__module__.startswith("optax.")


def _load_matching_arrays(
    run_directory: RunDirectory, agent: Agent, spec: Spec, template: AgentState
) -> pytree.Arrays:
    """Returns the arrays in the newest checkpoint that match `template`, by path.

    They include policy weights, critics and normalisers, but no optimiser state or replay buffer.
    Raises `UsageError` if a policy array is missing or has a different shape.
    """
    check_spec_compatibility(run_directory.read_spec(), spec, f"the start_from run {run_directory}")
    if not (checkpoint_paths := run_directory.list_checkpoints()):
        raise UsageError(f"{run_directory} has no checkpoint to start from")
    checkpoint_arrays, metadata = atomic_files.read_arrays(checkpoint_paths[0])
    config = read_verified_config(run_directory)
    had_curiosity, has_curiosity = (
        bool(x.get("curiosity")) for x in (config, agent.options.to_dict())
    )
    # The curiosity wrapper nests the learner state, and may be in only one of the two runs.
    learner_prefixes = f"{schema.AGENT}/learner/", f"{schema.AGENT}/learner/inner/"
    source_template = template
    if had_curiosity != has_curiosity:
        from plywise.agents.components.curiosity import CuriosityLearnerState

        learner = template.learner
        source_template = template._replace(
            learner=getattr(learner, "inner", None)
            if has_curiosity
            else CuriosityLearnerState(learner, None)  # type: ignore[arg-type]
        )
    checkpoint_arrays = migrate_arrays(
        checkpoint_arrays,
        metadata,
        config,
        run_directory.read_spec(),
        {schema.AGENT: source_template},
    )
    checkpoint_arrays = {
        name.replace(learner_prefixes[had_curiosity], learner_prefixes[has_curiosity], 1): array
        for name, array in checkpoint_arrays.items()
    }
    if isinstance(agent, SupportsPartialTransfer):
        template = agent.get_transferable_state(template)
    transferable_template = jax.tree.map(
        lambda x: None if _is_optimizer_state(x) else x, template, is_leaf=_is_optimizer_state
    )
    warm_start_arrays: pytree.Arrays = {}
    missing_paths = []
    for name, node in pytree.flatten_with_paths(schema.AGENT, transferable_template).items():
        try:
            stored_node = pytree.unflatten_from_arrays(name, checkpoint_arrays, node)
            warm_start_arrays |= pytree.flatten_to_arrays(name, stored_node)
        except UsageError as error:
            if name.startswith(schema.POLICY_PREFIXES["latest"]):
                raise UsageError(
                    f"the networks of {run_directory} are incompatible with these options ({name} "
                    "differs); keep that run's architecture options, such as hidden_sizes. An "
                    "algorithm instance, such as plywise.PPO(), sets all of its options explicitly"
                ) from error
            missing_paths.append(name.removeprefix(learner_prefixes[0]))
    if missing_paths:
        logger.warning(
            "%s has no compatible arrays for these paths, which are newly initialised: %s",
            run_directory,
            ", ".join(missing_paths),
        )
    return warm_start_arrays


def _replace_arrays(arrays: pytree.Arrays, state: AgentState) -> AgentState:
    """Returns `state` with each of its leaves that is in `arrays` replaced."""
    merged_arrays = pytree.flatten_to_arrays(schema.AGENT, state) | arrays
    return pytree.unflatten_from_arrays(schema.AGENT, merged_arrays, state)
