"""Implicit Q-learning (Kostrikov et al., 2022), which never evaluates an unlogged action."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.off_policy.transitions import TransitionBatch
from plywise.agents.offline.agent import OfflineActorState, OfflineAgent
from plywise.agents.offline.critics import CriticParameters, Critics, CriticState, ScalarEnsemble
from plywise.agents.offline.options import OfflineCriticOptions
from plywise.core.agent import Agent, AgentState, Learned
from plywise.core.options import option
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.losses import compute_min_q
from plywise.replay.windows import Windows


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(OfflineCriticOptions):
    """Offline Q-learning on the logged actions only, for any space. Recommended for logs."""

    expectile: float = option(
        0.7,
        "expectile (tau) of the value regression; 0.5 evaluates the logged behaviour, and values "
        "near 1 its best actions",
        low=0.5,
        high=0.999,
    )
    inverse_temperature: float = option(
        3.0,
        "inverse temperature (beta) of the advantage weights, per standard deviation of the "
        "advantage",
        above=0,
    )
    max_weight: float = option(100.0, "clipping limit of the advantage weights", above=1)

    def build(self, spec: Spec) -> Agent:
        return IQLAgent(self, spec)


class IQLLearnerState(NamedTuple):
    critics: CriticState
    value: CriticParameters
    value_optimizer: optax.OptState
    actor_optimizer: optax.OptState


class IQLAgent(OfflineAgent[IQLLearnerState]):
    options: IQL

    def __init__(self, options: IQL, spec: Spec):
        super().__init__(options, spec)
        self.critics = Critics(options, spec, self._reader, self._encoder)
        self.value_network = ScalarEnsemble(
            self._reader,
            self._encoder,
            0,
            options.hidden_sizes,
            options.activation,
            member_count=1,
            layer_norm=options.critic_layer_norm,
        )
        self._optimizer = options.make_optimizer()

    def init_learner(self, policy: OfflineActorState, key: PRNGKeyArray) -> IQLLearnerState:
        critics_key, value_key = split_key(key)
        value = self.value_network.layout.init(value_key)
        optimizer_states = map(self._optimizer.init, (value, policy.actor))
        return IQLLearnerState(self.critics.init(critics_key), value, *optimizer_states)

    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = super()._update_statistics(state, trajectory)
        critics = self.critics.update_statistics(learner.critics, trajectory)
        return AgentState(policy, learner._replace(critics=critics))

    def _compute_weights(
        self, advantage: Float[Array, " transitions"], transitions: TransitionBatch
    ) -> Float[Array, " transitions"]:
        """Returns min(exp(beta * A / std(A)), `max_weight`), with A centred over the minibatch."""
        advantage = advantage - transitions.compute_mean(advantage)
        inverse_std = jax.lax.rsqrt(transitions.compute_mean(advantage**2) + 1e-20)
        log_weights = self.options.inverse_temperature * inverse_std * advantage
        return jnp.exp(jnp.minimum(log_weights, math.log(self.options.max_weight)))

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        """Updates the three networks, each with the parameters before this update."""
        (actor, statistics), learner = state
        transitions, expectile = self._reader.read_transitions(batch), self.options.expectile
        q_value = compute_min_q(
            self.critics.predict_logged_values(learner.critics.target_parameters, statistics, batch)
        )

        def compute_value_loss(parameters: CriticParameters) -> tuple[Array, Array]:
            value = self.value_network(parameters, statistics, batch, None, is_next=False)[0]
            advantage = q_value - value
            losses = jnp.where(advantage < 0, 1 - expectile, expectile) * advantage**2
            return transitions.compute_mean(losses), advantage

        compute_value_gradient = jax.value_and_grad(compute_value_loss, has_aux=True)
        (value_loss, advantage), value_gradient = compute_value_gradient(learner.value)
        value_step = self._optimizer.step(learner.value, value_gradient, learner.value_optimizer)

        actor_gradient, metrics = jax.grad(self.compute_cloning_loss, has_aux=True)(
            actor, statistics, batch, self._compute_weights(advantage, transitions)
        )
        actor_step = self._optimizer.step(actor, actor_gradient, learner.actor_optimizer)

        next_value = self.value_network(learner.value, statistics, batch, None, is_next=True)[0]
        critics, critic_metrics = self.critics.update(
            learner.critics, statistics, batch, next_value
        )
        metrics |= critic_metrics | {"loss/value": value_loss}
        metrics["loss/total"] = value_loss + metrics["loss/critics"] + metrics["loss/actor"]
        return Learned(
            AgentState(
                OfflineActorState(actor_step.parameters, statistics),
                IQLLearnerState(critics, value_step.parameters, value_step.state, actor_step.state),
            ),
            metrics,
        )
