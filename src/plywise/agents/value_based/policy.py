"""The policy of the value-based agents: greedy or exploratory in the values of a Q-network."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.agents.components.joint_actions import JointActions
from plywise.agents.components.value_heads import ValueHead
from plywise.agents.value_based.exploration import (
    EpsilonGreedy,
    RepeatState,
    select_best_actions,
)
from plywise.agents.value_based.network import QNetwork
from plywise.core.agent import Decision
from plywise.core.flat_parameters import FlatParameters
from plywise.core.prng import split_key
from plywise.core.timestep import Transition
from plywise.maths.schedules import add_steps_saturating
from plywise.networks.observation_encoder import EncoderStatistics, RecurrentCarry
from plywise.networks.parameter_layout import ParameterLayout


class QPolicyState(NamedTuple):
    network: FlatParameters[QNetwork]
    statistics: EncoderStatistics
    steps: Int[Array, ""]
    """Number of environment steps observed, which determines epsilon."""


class QCarry(NamedTuple):
    recurrent: RecurrentCarry | None
    repeat: RepeatState | None


class QExtras(NamedTuple):
    q_value: Float[Array, " *batch"]
    """The Q-value of action 0, for the finiteness check: the argmax would hide a NaN."""
    carry: RecurrentCarry | None = None
    next_carry: RecurrentCarry | None = None
    """The carries before and after the step, for an agent that learns from its rollouts."""


class QPolicy:
    def __init__(self, network: QNetwork, actions: JointActions, exploration: EpsilonGreedy):
        self.layout, self.encoder = ParameterLayout(network), network.encoder
        self.actions, self.exploration = actions, exploration

    def init_state(self, key: PRNGKeyArray) -> QPolicyState:
        return QPolicyState(self.layout.init(key), self.encoder.init_statistics(), jnp.int32(0))

    def init_carry(self, num_envs: int) -> QCarry:
        return QCarry(self.encoder.init_carry(num_envs), self.exploration.init_state(num_envs))

    def update_statistics(self, state: QPolicyState, trajectory: Transition) -> QPolicyState:
        return state._replace(
            statistics=self.encoder.update_statistics(state.statistics, trajectory.observation),
            steps=add_steps_saturating(state.steps, trajectory.reward.size),
        )

    def act(
        self,
        value_head: ValueHead,
        state: QPolicyState,
        carry: QCarry,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        """Implements `Agent.act`, for a network whose outputs `value_head` decodes."""
        network, noise = self.layout.unflatten_parameters(state.network), None
        if explore and network.noise_scales:
            key, noise_key = split_key(key)
            noise = network.sample_noise(noise_key, len(observation))
        features = network.encoder.step(state.statistics, observation, carry.recurrent)
        q_values = value_head.decode_value(network(features, noise))
        mask, repeat_state = self.actions.expand_mask(action_mask).T, carry.repeat
        if explore:
            indices, repeat_state = self.exploration.sample_actions(
                q_values, mask, repeat_state, state.steps, key
            )
        else:
            indices = select_best_actions(q_values, mask)
        action = self.actions.decode_indices(indices)
        next_carry = QCarry(self.encoder.make_next_carry(features, action), repeat_state)
        return Decision(action, next_carry, QExtras(q_values[0]))
