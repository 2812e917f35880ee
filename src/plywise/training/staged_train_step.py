"""The training step for minibatches that pass through the host, several at a time.

They do if the replay buffer is remote, or if a host environment computes relabelled rewards.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.agent import AgentState
from plywise.core.devices import compile_in_background
from plywise.core.goal_functions import GoalOutcomes, GoalQuery
from plywise.core.prng import DUMMY_KEY, KeyData, offset_key, wrap_key
from plywise.core.timestep import Transition
from plywise.replay.stateful_buffer import StatefulReplayBuffer
from plywise.replay.windows import Windows
from plywise.training.learner_builder import TracedLearner
from plywise.training.metric_layout import MetricSums
from plywise.training.train_state import TrainState
from plywise.training.train_step import (
    BatchSource,
    Count,
    Learner,
    TrainStep,
    apply_updates,
    observe_trajectory,
)

if TYPE_CHECKING:
    from plywise.distributed.remote_replay import RemoteReplayBuffer


class BatchQueue(NamedTuple):
    """The minibatches of one call to the replay buffer, which `apply_updates` consumes in order."""

    batches: Windows
    feedback: tuple[Array | None, PyTree]
    """The `(errors, extras)` to write back, per minibatch. An unused one is None."""
    next_index: Array

    def sample(self, key: PRNGKeyArray) -> tuple[Windows, Array]:
        """Returns the next minibatch, which the replay buffer has already sampled with `key`."""
        return jax.tree.map(lambda x: x[self.next_index], self.batches), self.next_index

    def write_back(
        self, index: Array, batch: Windows, errors: Array | None, extras: PyTree
    ) -> BatchQueue:
        values = None if self.feedback[0] is None else errors, extras
        feedback = jax.tree.map(lambda rows, row: rows.at[index].set(row), self.feedback, values)
        return BatchQueue(self.batches, feedback, index + 1)


def _get_batch_shapes(learner: Learner, state_shapes: TrainState, batch_count: int) -> Windows:
    assert learner.replay_buffer
    key_shape = jax.eval_shape(wrap_key, DUMMY_KEY)
    windows, _ = jax.eval_shape(learner.replay_buffer.sample, state_shapes.replay, key_shape)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_count, *x.shape), x.dtype), windows)


def make_staged_train_step(
    learner: Learner,
    replay: StatefulReplayBuffer | RemoteReplayBuffer,
    traced_learner: TracedLearner,
    trajectory_spec: Transition,
) -> TrainStep:
    """Returns `train_step` for `replay`, split into compiled programs with host code between them.

    The agent's programs compile in threads; their first calls wait.
    """
    feedback_shapes, state_shapes = traced_learner.feedback_shapes, traced_learner.state_shapes
    source, relabeller = BatchSource(BatchQueue.sample, BatchQueue.write_back), learner.relabeller
    jit = partial(jax.jit, donate_argnums=0, compiler_options=traced_learner.compiler_options)

    @jit
    def observe(
        agent_state: AgentState, trajectory: Transition, success_rewards: Array | None
    ) -> AgentState:
        return observe_trajectory(learner, agent_state, trajectory, success_rewards)

    @jit
    def learn(
        agent_state: AgentState,
        batches: Windows,
        goal_outcomes: GoalOutcomes[Array] | None,
        key: KeyData,
        first_update: Count,
        update_count: Count,
    ) -> tuple[AgentState, PyTree, MetricSums]:
        if relabeller and goal_outcomes:
            batches = jax.vmap(relabeller.apply_outcomes)(batches, goal_outcomes)
        feedback = jax.tree.map(
            lambda x: jnp.zeros((replay.batch_count, *x.shape), x.dtype), feedback_shapes
        )
        queue = BatchQueue(jax.tree.map(jnp.asarray, batches), feedback, jnp.int32(0))
        next_state, queue, metric_sums = apply_updates(
            learner, source, agent_state, queue, key, update_count
        )
        if warmup := learner.critic_warmup:
            next_state = warmup.freeze_actor(first_update, next_state, agent_state)
        return next_state, queue.feedback, metric_sums

    batch_shapes, reward_shape = _get_batch_shapes(learner, state_shapes, replay.batch_count), None
    outcome_shapes = None
    if query := batch_shapes.goal_query:
        outcome_shapes = jax.eval_shape(
            lambda mask: GoalOutcomes(mask.astype(np.float32), mask), query.mask
        )
        reward_shape = jax.ShapeDtypeStruct(trajectory_spec.reward.shape, np.float32)
    compiled_observe = compile_in_background(
        observe, state_shapes.agent, trajectory_spec, reward_shape
    )
    compiled_learn = compile_in_background(
        learn,
        state_shapes.agent,
        batch_shapes,
        outcome_shapes,
        DUMMY_KEY,
        np.uint32(0),
        np.int32(0),
    )

    def train_step(
        state: TrainState, trajectory: Transition, first_update: Count, update_count: Count
    ) -> tuple[TrainState, MetricSums]:
        success_rewards = relabeller.verify_trajectory(trajectory) if relabeller else None
        replay.state = state.replay
        replay.add_trajectory(trajectory)
        agent_state = compiled_observe(state.agent, trajectory, success_rewards)
        first_key = offset_key(np.asarray(state.update_key), first_update)
        metric_sums: MetricSums = np.zeros(learner.metric_layout.width, np.float32)  # type: ignore[assignment]
        for offset in range(0, update_count, replay.batch_count):
            key = offset_key(first_key, np.int32(offset))
            chunk_size = np.int32(min(replay.batch_count, int(update_count) - offset))
            batches, goal_outcomes = replay.sample(key), None
            if relabeller and batches.goal_query:
                query = GoalQuery(*map(np.asarray, batches.goal_query))
                goal_outcomes = relabeller.functions.compute_outcomes(query)
            agent_state, feedback, chunk_sums = compiled_learn(
                agent_state, batches, goal_outcomes, key, first_update, chunk_size
            )
            metric_sums = metric_sums + chunk_sums if offset else chunk_sums
            replay.write_back(feedback, chunk_size)
        return state._replace(agent=agent_state, replay=replay.state), metric_sums

    return train_step
