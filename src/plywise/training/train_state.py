"""The device state of one seed, as one pytree."""

from typing import NamedTuple

import jax
import numpy as np

from plywise.collectors.jax_collector import CollectorState
from plywise.core.agent import Agent, AgentState
from plywise.core.prng import KeyData, offset_key, wrap_key
from plywise.core.sharding import count_shards, replicate_tree, shard_batch
from plywise.replay.buffer import shard_replay
from plywise.replay.samplers import ReplayState


class TrainState(NamedTuple):
    """The arrays that training updates. Compiled programs donate them, so keep no reference."""

    agent: AgentState
    replay: ReplayState | None
    """None if the agent has no replay buffer, or if the buffer is remote."""
    update_key: KeyData
    """Update `i` uses `offset_key(update_key, i)`."""
    collector: CollectorState | None = None
    """None unless the environment is compiled into the training loop."""


def init_agent_state(agent: Agent, key: KeyData) -> AgentState:
    policy = agent.init_policy(wrap_key(key))
    return AgentState(policy, agent.init_learner(policy, wrap_key(offset_key(key, np.uint32(1)))))


def shard_train_state(state: TrainState) -> TrainState:
    """Divides the replay rows and the environment instances among the devices, and copies the rest.

    It applies to arrays outside `jit`, and constrains the state of a traced program alike.
    """
    if count_shards() == 1:
        return state
    collector = state.collector
    if collector:
        env_axis = collector.rollout.time_step.player.shape
        collector = jax.tree.map(
            lambda x: shard_batch(x) if x.shape[:1] == env_axis else replicate_tree(x), collector
        )
    agent, update_key = replicate_tree((state.agent, state.update_key))
    replay = state.replay and shard_replay(state.replay)
    return state._replace(agent=agent, replay=replay, update_key=update_key, collector=collector)
