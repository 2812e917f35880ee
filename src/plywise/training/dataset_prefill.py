"""Loads an offline dataset into the replay buffer, or into the agent's own storage."""

import logging
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from plywise.config.run_options import RunOptions
from plywise.core.agent import Schedule
from plywise.core.errors import UsageError
from plywise.core.prng import offset_key, wrap_key
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.training.train_state import TrainState
from plywise.training.train_step import observe_trajectory

if TYPE_CHECKING:
    from plywise.training.builder import TrainingComponents

logger = logging.getLogger("plywise")


def apply_dataset_option(schedule: Schedule, options: RunOptions) -> Schedule:
    """Returns `schedule`, without demonstrations unless `options.data` is set."""
    if not ((sampling := schedule.sampling) and sampling.demonstration_fraction):
        return schedule
    if options.data is None:
        return schedule._replace(sampling=sampling._replace(demonstration_fraction=0.0))
    if sampling.batch_size < 2:
        raise UsageError(
            "demonstration_fraction requires minibatches of at least 2 transitions or sequences, "
            f"got {sampling.batch_size}; increase batch_size, or set demonstration_fraction to 0"
        )
    return schedule


def split_dataset(
    dataset: Transition, buffer: ReplayBuffer, trajectory_spec: Transition
) -> tuple[Transition, NDArray]:
    """Splits `dataset` into one contiguous segment per ring that `buffer` stores it in.

    Returns the transitions, [time, rings, ...], and a [time, rings] mask that is false for padding.
    """
    transition_count = len(dataset.reward)
    ring_count = 1 if buffer.demonstration_count else trajectory_spec.reward.shape[1]
    indices = np.arange(transition_count + -transition_count % ring_count).reshape(ring_count, -1).T
    transitions = jax.tree.map(lambda x: x[np.minimum(indices, transition_count - 1)], dataset)
    transitions.truncated[-1] = ~transitions.terminated[-1]
    extras = jax.tree.map(
        lambda x: np.zeros(indices.shape + x.shape[2:], x.dtype), trajectory_spec.extras
    )
    return transitions._replace(extras=extras), indices < transition_count


def _add_env_axis(dataset: Transition) -> Transition:
    return jax.tree.map(lambda x: x[:, None], dataset)


def check_dataset(components: TrainingComponents, dataset: Transition) -> None:
    """Raises `UsageError` if `dataset` exceeds `replay_size` or contradicts the goal methods."""
    learner, sampling = components.learner, components.schedule.sampling
    replay_size, required_size = learner.agent.options.to_dict()["replay_size"], len(dataset.reward)
    if sampling and (buffer := learner.replay_buffer):
        trajectory_spec = components.collector.trajectory_spec
        transitions, valid_mask = split_dataset(dataset, buffer, trajectory_spec)
        row_counts = valid_mask.sum(0) + (valid_mask & buffer.has_final_row(transitions)).sum(0)
        replay_size, required_size = sampling.replay_size, len(row_counts) * int(row_counts.max())
        if buffer.demonstration_count:
            required_size += -required_size % trajectory_spec.reward.shape[1] + buffer.min_size
            if required_size <= replay_size < 2 * row_counts[0]:
                logger.warning(
                    "data occupies %d of the %d rows of replay_size permanently; increase "
                    "replay_size to keep more new transitions",
                    row_counts[0],
                    replay_size,
                )
    if required_size > replay_size:
        has_demonstrations = bool(sampling and sampling.demonstration_fraction)
        raise UsageError(
            f"data requires a replay_size of at least {required_size:,}, got {replay_size:,}"
            + "; with demonstration_fraction=0 it requires less" * has_demonstrations
        )
    if learner.relabeller:
        learner.relabeller.verify_trajectory(_add_env_axis(dataset), "data")


def prefill_replay(
    components: TrainingComponents, state: TrainState, dataset: Transition
) -> TrainState:
    """Returns `state` after adding `dataset` [transitions, ...]. Its input arrays are donated."""
    learner, remote_replay = components.learner, components.remote_replay
    buffer, trajectory = learner.replay_buffer, _add_env_axis(dataset)
    if buffer is None:
        key = wrap_key(offset_key(state.update_key, np.uint32(2**32 - 1)))
        prefill_buffer = jax.jit(learner.agent.prefill_buffer, donate_argnums=0)  # type: ignore[attr-defined]
        return state._replace(agent=prefill_buffer(state.agent, jax.device_put(trajectory), key))
    segments, valid_mask = split_dataset(dataset, buffer, components.collector.trajectory_spec)
    if remote_replay and buffer.demonstration_count:
        remote_replay.add_demonstrations(segments)
    elif remote_replay:
        remote_replay.add_trajectory(segments, valid_mask)

    @partial(jax.jit, donate_argnums=0)
    def add_dataset(
        state: TrainState,
        trajectory: Transition,
        success_rewards: Array | None,
        segments: Transition,
        valid_mask: Array,
    ) -> TrainState:
        if (replay := state.replay) and buffer.demonstration_count:
            replay = buffer.add_demonstrations(replay, segments)
        elif replay:
            replay = buffer.add(replay, segments, valid_mask)
        agent_state = observe_trajectory(learner, state.agent, trajectory, success_rewards)
        return state._replace(agent=agent_state, replay=replay)

    success_rewards = learner.relabeller and learner.relabeller.verify_trajectory(
        trajectory, "data"
    )
    return add_dataset(state, jax.device_put(trajectory), success_rewards, segments, valid_mask)
