"""The networks and the update of FlashSAC. Acting and the actor's step are `OffPolicyAgent`'s."""

from functools import partial
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.components.action_heads import ContinuousActionHead
from plywise.agents.components.return_scaling import (
    SUPPORT_LIMIT,
    ReturnScaler,
    ReturnScalerState,
    make_categorical_head,
)
from plywise.agents.components.temperature import Temperature
from plywise.agents.off_policy.agent import (
    ActorLearnerState,
    OffPolicyActorState,
    OffPolicyAgent,
    OffPolicyLearnerState,
)
from plywise.core.agent import AgentState, Learned
from plywise.core.devices import prevent_fusion
from plywise.core.flat_parameters import FlatParameters
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.schedules import get_target_rate, update_periodically
from plywise.networks.batch_norm_mlp import BatchNormMLP, Moments
from plywise.networks.normalisation import get_averaging_rate
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows

if TYPE_CHECKING:
    from plywise.agents.off_policy.flash_sac import FlashSAC

Logits = Float[Array, "critics atoms batch"]


class BatchNormNetwork(eqx.Module):
    """An encoder, and the networks that read its features: the actor, or each of the critics."""

    encoder: ObservationEncoder
    members: tuple[BatchNormMLP, ...]


type Parameters = FlatParameters[BatchNormNetwork]


class FlashSACAgent(OffPolicyAgent):
    options: FlashSAC
    actor_layout: ParameterLayout[BatchNormNetwork]  # type: ignore[assignment]
    critics_layout: ParameterLayout[BatchNormNetwork]  # type: ignore[assignment]
    _action_head: ContinuousActionHead

    def __init__(
        self,
        options: FlashSAC,
        spec: Spec,
        action_head: ContinuousActionHead,
        temperature: Temperature,
    ):
        super().__init__(options, spec, action_head, temperature)
        self._return_scaler = ReturnScaler(
            options.reward_scale, options.discount, self._bonus_scale
        )

    def _make_member(self, *sizes: int) -> BatchNormMLP:
        return BatchNormMLP(sizes, self.options.activation, self.options.residual_blocks)

    def make_actor_network(self) -> BatchNormNetwork:  # type: ignore[override]
        fraction = self.options.actor_width_fraction
        hidden_sizes = [max(1, round(fraction * size)) for size in self.options.hidden_sizes]
        actor = self._make_member(self._encoder.size, *hidden_sizes, self._action_head.output_size)
        return BatchNormNetwork(self._encoder, (actor,))

    def make_critic_network(self) -> BatchNormNetwork:  # type: ignore[override]
        options, input_size = (
            self.options,
            self._critic_encoder.size + self._action_codec.dimensions,
        )
        critic = self._make_member(input_size, *options.hidden_sizes, options.atoms)
        return BatchNormNetwork(self._critic_encoder, (critic,) * options.critics)

    def _project_parameters[Network](
        self, layout: ParameterLayout[BatchNormNetwork], parameters: FlatParameters[Network]
    ) -> FlatParameters[Network]:
        if not self.options.project_weights:
            return parameters
        network = layout.unflatten_parameters(prevent_fusion(parameters.vector))
        members = [member.project_parameters() for member in network.members]
        arrays = jax.tree.leaves((network.encoder, members))
        return parameters.replace_vector(jnp.concatenate([x.ravel() for x in arrays]))

    def init_policy(self, key: PRNGKeyArray) -> OffPolicyActorState:
        policy = super().init_policy(key)
        return policy._replace(
            moments=self.actor_layout.module.members[0].init_moments(),
            greedy_actor=policy.actor if self.options.average_actor else None,
        )

    def init_learner(self, policy: OffPolicyActorState, key: PRNGKeyArray) -> OffPolicyLearnerState:
        learner = super().init_learner(policy, key)
        return learner._replace(return_statistics=self._return_scaler.init().returns)

    def compute_actor_outputs(
        self,
        policy: OffPolicyActorState,
        network: BatchNormNetwork,  # type: ignore[override]
        features: Array,
        key: PRNGKeyArray,
    ) -> Array:
        return network.members[0](features.T, policy.moments)[0].T

    def _convert_critics(
        self, learner: OffPolicyLearnerState, previous_learner: OffPolicyLearnerState
    ) -> OffPolicyLearnerState:
        """A categorical output cannot be rescaled, so the critics learn any change of units."""
        return learner

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = super().observe(state, trajectory)
        scaler_state = self._return_scaler.update_returns(
            ReturnScalerState(learner.reward_statistics, learner.return_statistics),
            trajectory.reward,
            trajectory.terminated,
            trajectory.truncated,
        )
        return AgentState(policy, learner._replace(return_statistics=scaler_state.returns))

    def _apply_critics(
        self,
        parameters: Parameters,
        state: AgentState,
        batch: Windows,
        actions: tuple[Array, Array],
        *,
        is_next: bool,
    ) -> tuple[Logits, Array, list[Moments]]:
        """Normalises (s, a) and (s', a') as one batch, and returns the logits of one half.

        Separate batches would give the two halves different statistics. Also returns the features
        of s, and each critic's batch statistics.
        """
        network = self.critics_layout.unflatten_parameters(parameters)
        statistics = state.learner.critic_statistics or state.policy.statistics
        features = [
            self._reader.encode_observations(statistics, batch, network.encoder, is_next=x)
            for x in (False, True)
        ]
        inputs = prevent_fusion(jnp.block([[x.T for x in features], [x.T for x in actions]]))
        logits, moments = [], []
        for critic in network.members:
            hidden, critic_moments = critic.apply_hidden_layers(inputs)
            logits.append(critic.output(jnp.split(hidden, 2, axis=1)[is_next]))
            moments.append(critic_moments)
        return jnp.stack(logits), features[0], moments

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        """Updates the critics, the actor and the target critics, all from the old parameters."""
        options, (policy, learner) = self.options, state
        transitions = self._reader.read_transitions(batch)
        value_head = make_categorical_head(options.atoms)
        scaler_state = ReturnScalerState(learner.reward_statistics, learner.return_statistics)
        transform = self._return_scaler.get_transform(scaler_state)
        reward, metrics = self._sum_scaled_rewards(
            learner.reward_statistics, transform, transitions
        )
        target_key, actor_key = split_key(key)
        temperature = learner.actor.temperature.value

        actor = self.actor_layout.unflatten_parameters(policy.actor)
        next_features = self._reader.encode_observations(
            policy.statistics, batch, actor.encoder, is_next=True
        )
        next_action, next_entropy = self._action_head.sample_reparameterised(
            self.compute_actor_outputs(policy, actor, next_features, key), target_key
        )
        apply_critics = partial(
            self._apply_critics, state=state, batch=batch, actions=(transitions.action, next_action)
        )
        next_logits, _, _ = apply_critics(learner.target_critics, is_next=True)
        soft_reward = reward + transitions.discount_value(temperature * next_entropy)
        target = value_head.compute_target(soft_reward, transitions.bootstrap_discount, next_logits)
        target_value = reward + transitions.discount_value(
            value_head.decode_value(next_logits).min(0)
        )

        def compute_critic_loss(
            parameters: Parameters,
        ) -> tuple[Array, tuple[Logits, Array, list[Moments]]]:
            outputs = apply_critics(parameters, is_next=False)
            losses = value_head.compute_loss(outputs[0], target[None]).sum(0)
            loss = transitions.compute_mean(transitions.importance_weight * losses)
            return options.value_weight * loss, outputs

        compute_gradient = jax.value_and_grad(compute_critic_loss, has_aux=True)
        (loss, (logits, features, moments)), gradient = compute_gradient(learner.critics)
        metrics |= self._critics_optimizer.get_metrics(learner.optimizer)
        step_output = self._critics_optimizer.step(learner.critics, gradient, learner.optimizer)
        critics = self._project_parameters(self.critics_layout, step_output.parameters)

        def compute_q_values(action: Array) -> Float[Array, "critics batch 1"]:
            # The statistics are constants here, so that no sample's action affects another's value.
            members = self.critics_layout.unflatten_parameters(learner.critics).members
            inputs = jnp.concatenate([features.T, action.T])
            logits = [critic(inputs, x)[0] for critic, x in zip(members, moments, strict=True)]
            return jnp.stack([value_head.decode_value(x) for x in logits])[..., None]

        def step_actor(
            policy: OffPolicyActorState, actor_learner: ActorLearnerState
        ) -> tuple[OffPolicyActorState, ActorLearnerState]:
            def compute_loss(parameters: Parameters) -> tuple[Array, tuple[Array, Moments]]:
                actor = self.actor_layout.unflatten_parameters(parameters)
                features = self._reader.encode_observations(
                    policy.statistics, batch, actor.encoder, is_next=False
                )
                outputs, moments = actor.members[0](features.T)
                value, entropy = self._action_head.estimate_value(
                    compute_q_values, outputs.T, transitions.action_mask, actor_key, is_target=False
                )
                loss = self._compute_actor_loss(transitions, value + temperature * entropy)
                return loss, (entropy, moments)

            compute_gradient = jax.value_and_grad(compute_loss, has_aux=True)
            (loss, (entropy, moments)), gradient = compute_gradient(policy.actor)
            actor, actor_learner = self._apply_actor_gradient(
                policy.actor, actor_learner, gradient.vector, loss, entropy, transitions
            )
            rate = get_averaging_rate(learner.updates // options.policy_delay)
            actor = self._project_parameters(self.actor_layout, actor)
            return policy._replace(
                actor=actor,
                greedy_actor=policy.greedy_actor
                and optax.incremental_update(actor, policy.greedy_actor, rate),
                moments=optax.incremental_update(moments, policy.moments, rate),
            ), actor_learner

        policy, actor_learner = update_periodically(
            learner.updates, options.policy_delay, step_actor, policy, learner.actor
        )
        is_valid = transitions.sample_weight > 0
        scaler_state = self._return_scaler.include_targets(
            scaler_state, jnp.where(is_valid, target_value, 0)
        )
        tau = get_target_rate(learner.updates, options.target_rate, options.target_period)
        learner = learner._replace(
            critics=critics,
            target_critics=optax.incremental_update(critics, learner.target_critics, tau),
            optimizer=step_output.state,
            actor=actor_learner,
            updates=learner.updates + 1,
            return_statistics=scaler_state.returns,
        )
        q_value = value_head.decode_value(logits[0])
        td_errors = jnp.abs(q_value - (target_value + soft_reward - reward))
        metrics |= self._get_metrics(
            transitions, transform, actor_learner, loss, q_value, td_errors
        )
        metrics["learner/temperature"] = temperature
        # The automatic scale grows instead, so only a fixed one needs this metric's warning.
        if options.reward_scale != "auto":
            metrics["learner/clipped_targets"] = transitions.compute_mean(
                jnp.abs(target_value) > SUPPORT_LIMIT
            )
        window_errors = self._reader.compute_window_errors(batch, td_errors)
        return Learned(AgentState(policy, learner), metrics, window_errors)
