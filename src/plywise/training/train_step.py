"""The pure training step: adds one trajectory to a `TrainState`, and applies its updates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.agent import Agent, AgentState, Learned
from plywise.core.prng import KeyData, offset_key, split_update_key, wrap_key
from plywise.core.sharding import replicate_tree
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.samplers import ReplayState
from plywise.replay.windows import Windows
from plywise.training.critic_warmup import CriticWarmup
from plywise.training.goal_relabeller import GoalRelabeller
from plywise.training.metric_layout import MetricLayout, MetricSums
from plywise.training.train_state import TrainState, shard_train_state

type Count = Array | np.integer
type UpdateCarry[State] = tuple[AgentState, State, MetricSums]
type TrainStep = Callable[[TrainState, Transition, Count, Count], tuple[TrainState, MetricSums]]
"""`train_step` with its `learner` bound."""


class BatchSource[State](NamedTuple):
    """Pure functions with the signatures of `ReplayBuffer.sample` and `ReplayBuffer.write_back`."""

    sample: Callable[[State, PRNGKeyArray], tuple[Windows, Array]]
    write_back: Callable[[State, Array, Windows, Array | None, PyTree], State]


class Learner(NamedTuple):
    """The stateless functions and layouts of the training step, which all seeds share."""

    agent: Agent
    learn: Callable[[AgentState, PyTree, PRNGKeyArray], Learned]
    """`agent.learn` under `jit`, so that all programs share one trace of it."""
    metric_layout: MetricLayout
    replay_buffer: ReplayBuffer | None
    replay_source: BatchSource[ReplayState] | None
    task_mesh: Mesh | None = None
    """The CPU devices of the parallel tasks in `learn`, if it has any."""
    critic_warmup: CriticWarmup | None = None
    relabeller: GoalRelabeller | None = None


def observe_trajectory(
    learner: Learner,
    state: AgentState,
    trajectory: Transition,
    success_rewards: Array | None = None,
) -> AgentState:
    """Calls `agent.observe`. Relabelling for a host environment requires `success_rewards`."""
    if relabeller := learner.relabeller:
        if success_rewards is None:
            success_rewards = relabeller.compute_success_rewards(trajectory)
        trajectory = relabeller.mix_in_successes(trajectory, success_rewards)
    return learner.agent.observe(state, trajectory)


def train_step(
    learner: Learner,
    state: TrainState,
    trajectory: Transition,
    first_update: Count,
    update_count: Count,
) -> tuple[TrainState, MetricSums]:
    """Adds `trajectory` [time, num_envs, ...], and applies `update_count` updates.

    `first_update` is the number of earlier updates, modulo 2 ** 32. Without a replay buffer,
    `agent.learn` is called once on `trajectory`, and performs all the updates itself. Returns the
    next state, and the sums of the metrics over the updates.
    """
    # In eager mode, `trajectory` contains NumPy arrays.
    trajectory = jax.tree.map(jnp.asarray, trajectory)
    agent, layout = learner.agent, learner.metric_layout
    key = offset_key(state.update_key, first_update)

    def freeze_actor(agent_state: AgentState) -> AgentState:
        warmup = learner.critic_warmup
        return (
            warmup.freeze_actor(first_update, agent_state, state.agent) if warmup else agent_state
        )

    if learner.replay_buffer is None:
        output = learner.learn(state.agent, trajectory, wrap_key(key))
        metrics = layout.pack_tree(output.metrics)
        metric_sums = metrics if layout.has_weighted_metrics else metrics * update_count
        state = state._replace(agent=agent.observe(freeze_actor(output.state), trajectory))
        return shard_train_state(state), metric_sums
    assert state.replay and learner.replay_source
    replay = learner.replay_buffer.add(state.replay, trajectory)
    agent_state = observe_trajectory(learner, state.agent, trajectory)
    agent_state, replay, metric_sums = apply_updates(
        learner, learner.replay_source, agent_state, replay, key, update_count
    )
    state = state._replace(agent=freeze_actor(agent_state), replay=replay)
    return shard_train_state(state), metric_sums


def apply_updates[State](
    learner: Learner,
    source: BatchSource[State],
    agent_state: AgentState,
    source_state: State,
    key: KeyData,
    update_count: Count,
) -> UpdateCarry[State]:
    """Learns from `update_count` minibatches of `source`. Update `i` uses `offset_key(key, i)`."""

    def apply_update(update_index: Array, carry: UpdateCarry[State]) -> UpdateCarry[State]:
        agent_state, source_state, metric_sums = carry
        sample_key, learn_key = split_update_key(offset_key(key, update_index))
        batch, indices = source.sample(source_state, sample_key)
        output = learner.learn(agent_state, batch, learn_key)
        # JAX removes from the loop's carry every array that `write_back` returns unchanged.
        source_state = source.write_back(source_state, indices, batch, output.errors, output.extras)
        return (
            replicate_tree(output.state),
            source_state,
            metric_sums + learner.metric_layout.pack_tree(output.metrics),
        )

    initial_carry = agent_state, source_state, jnp.zeros(learner.metric_layout.width)
    return jax.lax.fori_loop(np.int32(0), update_count, apply_update, initial_carry)
