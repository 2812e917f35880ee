"""The part that all offline agents share: the actor, and its weighted maximum-likelihood loss."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.off_policy.base import TDAgent
from plywise.agents.off_policy.transitions import TransitionBatch, TransitionReader
from plywise.agents.offline.actor import OfflineActorNetwork
from plywise.agents.offline.options import OfflineOptions
from plywise.agents.on_policy.networks import ActionDistribution
from plywise.core.agent import AgentState, Decision, Learned
from plywise.core.flat_parameters import FlatParameters
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.networks.observation_encoder import EncoderStatistics, RecurrentCarry
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows

type ActorParameters = FlatParameters[OfflineActorNetwork]
type Metrics = dict[str, Array]


class OfflineActorState(NamedTuple):
    actor: ActorParameters
    statistics: EncoderStatistics


class OfflineAgent[LearnerState](TDAgent):
    """An agent whose `observe` receives the dataset once, before the first update."""

    options: OfflineOptions

    def __init__(self, options: OfflineOptions, spec: Spec, *, is_stochastic: bool = True):
        super().__init__(options, spec)
        self.actor_layout = ParameterLayout(
            OfflineActorNetwork(options, self._encoder, spec.actions, is_stochastic=is_stochastic)
        )

    def init_policy(self, key: PRNGKeyArray) -> OfflineActorState:
        return OfflineActorState(self.actor_layout.init(key), self._encoder.init_statistics())

    @abc.abstractmethod
    def init_learner(self, policy: OfflineActorState, key: PRNGKeyArray) -> LearnerState: ...

    @abc.abstractmethod
    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned: ...

    def compute_metrics(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Metrics:
        """Returns the metrics of an update on `batch`. XLA removes the unused update itself."""
        return self.learn(state, batch, key).metrics

    def init_carry(self, num_envs: int) -> RecurrentCarry | None:
        return self._encoder.init_carry(num_envs)

    def act(
        self,
        policy: OfflineActorState,
        carry: RecurrentCarry | None,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        network = self.actor_layout.unflatten_parameters(policy.actor)
        features = network.encoder.step(policy.statistics, observation, carry)
        distribution = network(features, action_mask)
        action = self.select_greedy_action(distribution)
        if explore:
            keys = split_key(key)
            action = self._action_codec.join_components(
                distribution.categorical.sample(keys[0]), distribution.gaussian.sample(keys[1])
            )
        # Exposes a NaN to the finiteness check, which selecting a discrete action would hide.
        log_probabilities = distribution.categorical.log_probabilities
        extras = {"logit": log_probabilities[:, 0, 0]} if action_mask.size else None
        return Decision(action, self._encoder.make_next_carry(features, action), extras)

    def select_greedy_action(self, distribution: ActionDistribution) -> Array:
        return self._action_codec.join_components(
            distribution.categorical.compute_mode(), distribution.gaussian.mean
        )

    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy = state.policy
        statistics = self._encoder.update_statistics(policy.statistics, trajectory.observation)
        return state._replace(policy=policy._replace(statistics=statistics))

    def predict_distribution(
        self, policy: OfflineActorState, reader: TransitionReader, batch: Windows, *, is_next: bool
    ) -> ActionDistribution:
        """Returns the policy at each transition's observation, or with `is_next` its last one."""
        network = self.actor_layout.unflatten_parameters(policy.actor)
        transitions = reader.read_transitions(batch)
        features = reader.encode_observations(
            policy.statistics, batch, network.encoder, is_next=is_next
        )
        return network(
            features, transitions.next_action_mask if is_next else transitions.action_mask
        )

    def compute_cloning_loss(
        self,
        actor: ActorParameters,
        statistics: EncoderStatistics,
        batch: Windows,
        weights: Float[Array, " transitions"] | float,
    ) -> tuple[Array, Metrics]:
        """Returns the mean of -`weights` * log pi(a | s) over the logged actions, and metrics."""
        transitions = self._reader.read_transitions(batch)
        distribution = self.predict_distribution(
            OfflineActorState(actor, statistics), self._reader, batch, is_next=False
        )
        log_probability = distribution.compute_log_probability(
            *self._action_codec.split_components(transitions.action)
        )
        loss = -transitions.compute_mean(weights * log_probability)
        return loss, {"loss/actor": loss} | self._compare_actions(distribution, transitions)

    def _compare_actions(
        self, distribution: ActionDistribution, transitions: TransitionBatch
    ) -> Metrics:
        """Returns how closely the greedy actions match the logged ones."""
        categorical, gaussian = jax.lax.stop_gradient(distribution)
        indices, continuous_actions = self._action_codec.split_components(transitions.action)
        metrics = {}
        if self._action_codec.sizes:
            is_match = (categorical.compute_mode() == indices).all(-1)
            metrics["learner/action_accuracy"] = transitions.compute_mean(is_match)
        if self._action_codec.dimensions:
            squared_errors = jnp.square(gaussian.mean - continuous_actions).mean(-1)
            metrics["learner/action_mse"] = transitions.compute_mean(squared_errors)
        return metrics
