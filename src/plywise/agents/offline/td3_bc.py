"""TD3+BC (Fujimoto and Gu, 2021), with the critics of ReBRAC (Tarasov et al., 2023)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from plywise.agents.components.action_heads import add_smoothing_noise
from plywise.agents.components.options import TargetNoiseOptions
from plywise.agents.offline.agent import ActorParameters, Metrics, OfflineActorState, OfflineAgent
from plywise.agents.offline.critics import Critics, CriticState
from plywise.agents.offline.options import OfflineCriticOptions
from plywise.core.agent import Agent, AgentState, Learned
from plywise.core.errors import UsageError
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.losses import compute_dpg_objective, compute_min_q
from plywise.maths.schedules import get_target_rate, update_periodically
from plywise.replay.windows import Windows


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BC(OfflineCriticOptions):
    """Offline TD3 with a behaviour cloning penalty, for bounded continuous actions."""

    critic_layer_norm: bool = override_default(OfflineCriticOptions, "critic_layer_norm", True)
    target_noise_options = OptionGroup(TargetNoiseOptions)
    policy_delay: int = option(2, "number of critic updates per actor update", low=1)
    bc_weight: float = option(
        0.1,
        "coefficient of the mean squared distance from the logged action in the actor loss, "
        "relative to Q / mean |Q|; it is 1 / alpha",
        low=0,
    )

    def build(self, spec: Spec) -> Agent:
        if spec.actions.sizes or not spec.actions.is_bounded.all():
            raise UsageError(
                "TD3BC requires continuous actions with finite bounds, got "
                f"{spec.action_space}; use iql"
            )
        return TD3BCAgent(self, spec)


class TD3BCLearnerState(NamedTuple):
    critics: CriticState
    target_actor: ActorParameters
    actor_optimizer: optax.OptState
    actor_metrics: Metrics
    """Metrics of the latest actor update, repeated for updates that `policy_delay` skips."""


class TD3BCAgent(OfflineAgent[TD3BCLearnerState]):
    options: TD3BC

    def __init__(self, options: TD3BC, spec: Spec):
        super().__init__(options, spec, is_stochastic=False)
        self.critics = Critics(options, spec, self._reader, self._encoder)
        self._optimizer = options.make_optimizer(delay=options.policy_delay)

    def init_learner(self, policy: OfflineActorState, key: PRNGKeyArray) -> TD3BCLearnerState:
        metrics = dict.fromkeys(("learner/action_mse", "loss/actor"), jnp.float32(0))
        optimizer_state = self._optimizer.init(policy.actor)
        return TD3BCLearnerState(self.critics.init(key), policy.actor, optimizer_state, metrics)

    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = super()._update_statistics(state, trajectory)
        critics = self.critics.update_statistics(learner.critics, trajectory)
        return AgentState(policy, learner._replace(critics=critics))

    def compute_metrics(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Metrics:
        # Update 0 includes the actor, whatever the `policy_delay`.
        learner = state.learner._replace(critics=state.learner.critics._replace(updates=0))
        return super().compute_metrics(state._replace(learner=learner), batch, key)

    def _compute_actor_loss(
        self, actor: ActorParameters, state: AgentState, batch: Windows
    ) -> tuple[Array, Metrics]:
        """Returns `bc_weight` * mean((pi(s) - a)^2) - mean(Q) / mean|Q|, and metrics."""
        (policy, learner), transitions = state, self._reader.read_transitions(batch)

        def compute_q_value(action: Array) -> Array:
            return compute_min_q(
                self.critics.network(
                    learner.critics.parameters, policy.statistics, batch, action, is_next=False
                )
            )

        policy = policy._replace(actor=actor)
        action = self.predict_distribution(policy, self._reader, batch, is_next=False).gaussian.mean
        q_value = compute_dpg_objective(compute_q_value, action, None)
        q_scale = jax.lax.stop_gradient(transitions.compute_mean(jnp.abs(q_value))) + 1e-6
        action_mse = transitions.compute_mean(jnp.square(action - transitions.action).mean(-1))
        loss = self.options.bc_weight * action_mse - transitions.compute_mean(q_value) / q_scale
        return loss, {"learner/action_mse": action_mse, "loss/actor": loss}

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        """Updates the critics and the actor, each with the parameters before this update."""
        (policy, learner), options = state, self.options
        target_policy = policy._replace(actor=learner.target_actor)
        _, gaussian = self.predict_distribution(target_policy, self._reader, batch, is_next=True)
        next_action = add_smoothing_noise(gaussian.mean, options.target_noise_options, key)
        next_q_values = self.critics.network(
            learner.critics.target_parameters, policy.statistics, batch, next_action, is_next=True
        )
        next_value = compute_min_q(next_q_values)
        critics, metrics = self.critics.update(
            learner.critics, policy.statistics, batch, next_value
        )

        def update_actor(
            actor: ActorParameters, optimizer_state: optax.OptState, _: Metrics
        ) -> tuple[ActorParameters, optax.OptState, Metrics]:
            compute_gradient = jax.grad(self._compute_actor_loss, has_aux=True)
            gradient, actor_metrics = compute_gradient(actor, state, batch)
            step_output = self._optimizer.step(actor, gradient, optimizer_state)
            return step_output.parameters, step_output.state, actor_metrics

        update_count = learner.critics.updates
        actor, optimizer_state, actor_metrics = update_periodically(
            update_count,
            options.policy_delay,
            update_actor,
            *(policy.actor, learner.actor_optimizer, learner.actor_metrics),
        )
        tau = get_target_rate(update_count, options.target_rate, options.target_period)
        target_actor = optax.incremental_update(actor, learner.target_actor, tau)
        metrics |= actor_metrics
        metrics["loss/total"] = metrics["loss/critics"] + metrics["loss/actor"]
        return Learned(
            AgentState(
                policy._replace(actor=actor),
                TD3BCLearnerState(critics, target_actor, optimizer_state, actor_metrics),
            ),
            metrics,
        )
