"""Serialises a `RunState` to the named arrays and metadata of a checkpoint, and restores it."""

import jax

from plywise.collectors.base import TruncatedEpisodes, get_current_observations
from plywise.core.errors import UsageError
from plywise.core.finite_checks import require_finite
from plywise.core.prng import Stream, derive_key, derive_long_seed
from plywise.core.pytree import Arrays, flatten_to_arrays, unflatten_from_arrays
from plywise.storage import atomic_files, schema
from plywise.storage.migrations import migrate_checkpoint
from plywise.training.builder import TrainingComponents
from plywise.training.policy_files import (
    describe_policies,
    export_policy,
    restore_selection,
    write_policy,
)
from plywise.training.policy_selection import Selection, serialise_selection
from plywise.training.run_state import Counters, RunState
from plywise.training.train_state import TrainState


def _serialise_train_state(components: TrainingComponents, state: TrainState) -> Arrays:
    """Returns the arrays of the agent, the replay buffer and the collector, local or not."""
    arrays = flatten_to_arrays(schema.AGENT, jax.device_get(state.agent))
    if components.remote_replay:
        arrays |= components.remote_replay.to_arrays()
    elif state.replay and (buffer := components.learner.replay_buffer):
        arrays |= buffer.to_arrays(state.replay)
    if components.jax_collector and state.collector:
        return arrays | components.jax_collector.to_arrays(state.collector)
    return arrays | components.collector.get_state_dict()


def _deserialise_train_state(
    components: TrainingComponents, seed: int, arrays: Arrays
) -> TrainState:
    """Inverts `_serialise_train_state`, except for the collector."""
    agent_state = unflatten_from_arrays(schema.AGENT, arrays, components.state_shapes.agent)
    # Copy into buffers that JAX owns, because updates overwrite them in place.
    state = jax.device_put(
        TrainState(agent_state, None, derive_key(seed, Stream.UPDATES)), may_alias=False
    )
    if components.remote_replay:
        components.remote_replay.load_arrays(arrays)
    elif buffer := components.learner.replay_buffer:
        return state._replace(replay=buffer.from_arrays(arrays))
    return state


def _get_metric_sums(state: RunState) -> dict[str, object]:
    return {"packed": state.metric_sums, "layout": state.components.learner.metric_layout}


def save_checkpoint(state: RunState) -> None:
    """Writes the checkpoint, and then the files that are derived from it."""
    steps = state.counters.steps
    if state.is_competitive:
        # Competition may be detected only after an evaluation has been recorded as a score.
        state.selection = Selection()
        state.clear_scores()
    arrays = _serialise_train_state(state.components, state.train_state)
    arrays |= state.episode_tracker.get_state_dict()
    arrays |= flatten_to_arrays(schema.METRIC_SUMS, _get_metric_sums(state))
    arrays |= state.agent_return_tracker.get_state_dict() if state.agent_return_tracker else {}
    arrays |= state.opponent_pool.get_state_dict() if state.components.elo_evaluator else {}
    # A finite loss validates only the weights before its update, so check the final weights.
    for name in (name for name in arrays if name.startswith("agent/policy/")):
        require_finite(name.removeprefix("agent/"), arrays[name], f"at step {steps}")
    selection_arrays, selection_metadata = serialise_selection(state.selection)
    summary = state.make_summary()
    metadata: schema.CheckpointMetadata = {
        "counters": {key: getattr(state.counters, key) for key in schema.COUNTER_KEYS},
        "config": state.config.to_toml(),
        "record": state.run_record,
        "summary": summary,
        "policies": describe_policies(state),
        "selection": selection_metadata,
        "lane": state.lane,
        "metrics": state.checkpoint_rows,
    }
    state.run_directory.save_checkpoint(steps, arrays | selection_arrays, metadata)
    for policy_name in schema.POLICY_PREFIXES:
        write_policy(state, policy_name)
    if state.components.exporter and state.counters.updates:
        export_policy(state, is_required=bool(summary["finished"]))
    # Written last, so that `finished` implies that all other files are complete.
    atomic_files.write_json(state.run_directory.summary_path, summary)


def restore_checkpoint(state: RunState) -> bool:
    """Loads the newest valid checkpoint, and returns whether there was one."""
    checkpoint = state.run_directory.load_latest_checkpoint()
    if checkpoint is None:
        return False
    components, learner = state.components, state.components.learner
    arrays, metadata = migrate_checkpoint(
        *checkpoint,
        state.config.to_record(),
        components.spec,
        agent=learner.agent,
        agent_shapes=components.state_shapes.agent,
        trajectory_spec=components.collector.trajectory_spec,
        replay_layout=learner.replay_buffer.layout if learner.replay_buffer else None,
        metric_layout=learner.metric_layout,
    )
    worker_count, seed = state.counters.workers, state.config.run_options.seed
    state.counters = Counters(**metadata["counters"])
    try:
        stored_sums = unflatten_from_arrays(schema.METRIC_SUMS, arrays, _get_metric_sums(state))
        state.metric_sums = stored_sums["packed"]
    except UsageError:
        # The learner logged different metrics, so the next row averages only over new updates.
        state.counters.row_updates = state.counters.updates
    state.checkpoint_rows = metadata.get("metrics")
    state.train_state = _deserialise_train_state(state.components, seed, arrays)
    state.episode_tracker.load_state_dict(arrays)
    if state.components.elo_evaluator:
        state.opponent_pool.load_state_dict(arrays, state.policy)
    if state.agent_return_tracker:
        state.agent_return_tracker.load_state_dict(arrays)
    if truncated_episodes := _restore_collector(state, arrays, worker_count):
        state.truncate_episodes(truncated_episodes)
    restore_selection(state, arrays, metadata)
    return True


def _restore_collector(
    state: RunState, arrays: Arrays, worker_count: int
) -> TruncatedEpisodes | None:
    """Restores the collector, or restarts it if `worker_count` differs from the checkpoint's.

    Returns the episodes that cannot be continued, if any.
    """
    counters, seed = state.counters, state.config.run_options.seed
    has_worker_count_changed, counters.workers = counters.workers != worker_count, worker_count
    counters.restarts += has_worker_count_changed
    if counters.restarts:
        seed = derive_long_seed(seed, Stream.RESTARTS, counters.restarts)
    if not has_worker_count_changed:
        if not (collector := state.components.jax_collector):
            return state.components.collector.load_state_dict(seed, arrays)
        collector_state = collector.from_arrays(seed, arrays)
        state.train_state = state.train_state._replace(collector=collector_state)
        return None
    state.start_collector(seed)
    running_mask = state.episode_tracker.running_length > 0
    reason = "the number of workers has changed"
    return (
        TruncatedEpisodes(running_mask, *get_current_observations(arrays), reason)
        if running_mask.any()
        else None
    )
