"""Off-policy actor-critic agent for DDPG, TD3 and SAC.

The critics learn from n-step TD targets, and the actor maximises their Q-values. The algorithms
differ in the action head and in the use of an entropy term.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from plywise.agents.components.action_heads import ActionHead, CriticFunction
from plywise.agents.components.return_scaling import ReturnStatistics
from plywise.agents.components.temperature import Temperature, TemperatureState
from plywise.agents.components.value_heads import ScalarValueHead
from plywise.agents.off_policy.base import TDAgent
from plywise.agents.off_policy.networks import ActorNetwork, CriticNetwork
from plywise.agents.off_policy.options import OffPolicyOptions
from plywise.agents.off_policy.transitions import TransitionBatch
from plywise.core.agent import AgentState, Decision, Learned
from plywise.core.flat_parameters import FlatParameters, Vector
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.running_statistics import RewardStatistics, RewardTransform
from plywise.maths.schedules import (
    add_steps_saturating,
    get_target_rate,
    is_before,
    update_periodically,
)
from plywise.networks.batch_norm_mlp import Moments
from plywise.networks.ensemble import Ensemble, rescale_ensemble
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import (
    EncoderStatistics,
)
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows


class OffPolicyActorState(NamedTuple):
    actor: FlatParameters[ActorNetwork]
    statistics: EncoderStatistics
    steps: Int[Array, ""]
    """Number of environment steps observed, which determines the end of the warm-up."""
    moments: Moments | None = None
    """The running statistics of a batch-normalised actor."""
    greedy_actor: FlatParameters[ActorNetwork] | None = None
    """If set, a moving average of `actor`, which selects the greedy actions."""


class OffPolicyCarry(NamedTuple):
    recurrent: PyTree
    noise: PyTree


class ActorLearnerState(NamedTuple):
    optimizer: optax.OptState
    temperature: TemperatureState | None
    metrics: dict[str, Array]
    """Metrics of the latest actor update, repeated for updates that `policy_delay` skips."""


class OffPolicyLearnerState(NamedTuple):
    critics: FlatParameters[CriticNetwork]
    target_critics: FlatParameters[CriticNetwork]
    target_actor: FlatParameters[ActorNetwork] | None
    optimizer: optax.OptState
    actor: ActorLearnerState
    updates: Int[Array, ""]
    reward_statistics: RewardStatistics
    critic_statistics: EncoderStatistics | None = None
    """The observation statistics of a privileged critic. Other critics use the actor's."""
    return_statistics: ReturnStatistics | None = None
    """Scales the rewards of categorical critics."""


class OffPolicyAgent(TDAgent):
    options: OffPolicyOptions

    def __init__(
        self,
        options: OffPolicyOptions,
        spec: Spec,
        action_head: ActionHead,
        temperature: Temperature | None,
    ):
        """Builds the networks and optimisers.

        A `temperature` enables the entropy term. TD targets then use the online actor instead of a
        target actor.
        """
        super().__init__(options, spec)
        self._action_head, self._temperature = action_head, temperature
        self._is_critic_privileged = bool(spec.privileged_keys)
        self._critic_encoder = (
            options.make_encoder(spec, is_privileged=True)
            if spec.privileged_keys
            else self._encoder
        )
        self.input_descriptions = self._critic_encoder.input_descriptions
        self._value_head = ScalarValueHead(options.value_loss)
        self.actor_layout = ParameterLayout(self.make_actor_network())
        self.critics_layout = ParameterLayout(self.make_critic_network())
        self._actor_optimizer = options.make_optimizer(delay=options.policy_delay)
        self._critics_optimizer = options.make_optimizer()

    def make_actor_network(self) -> ActorNetwork:
        sizes = [self._encoder.size, *self.options.hidden_sizes, self._action_head.output_size]
        return ActorNetwork(self._encoder, MLP(sizes, self.options.activation, output_scale=0.1))

    def make_critic_network(self) -> CriticNetwork:
        options, input_size = (
            self.options,
            self._critic_encoder.size + self._action_codec.dimensions,
        )
        sizes = [input_size, *options.hidden_sizes, self._action_head.critic_output_size]
        critic = Ensemble(sizes, options.critics, options.activation, output_scale=0.1)
        return CriticNetwork(self._critic_encoder, critic)

    def init_policy(self, key: PRNGKeyArray) -> OffPolicyActorState:
        return OffPolicyActorState(
            self.actor_layout.init(key), self._encoder.init_statistics(), jnp.int32(0)
        )

    def init_learner(self, policy: OffPolicyActorState, key: PRNGKeyArray) -> OffPolicyLearnerState:
        critics, temperature = self.critics_layout.init(key), self._temperature
        metric_names = ["loss/actor"] + ["learner/entropy", "learner/entropy_target"] * bool(
            temperature
        )
        actor_learner = ActorLearnerState(
            optimizer=self._actor_optimizer.init(policy.actor),
            temperature=temperature.init() if temperature else None,
            metrics=dict.fromkeys(metric_names, jnp.float32(0)),
        )
        return OffPolicyLearnerState(
            critics=critics,
            target_critics=critics,
            target_actor=None if temperature else policy.actor,
            optimizer=self._critics_optimizer.init(critics),
            actor=actor_learner,
            updates=jnp.int32(0),
            reward_statistics=RewardStatistics.init(),
            critic_statistics=self._critic_encoder.init_statistics()
            if self._is_critic_privileged
            else None,
        )

    def init_carry(self, num_envs: int) -> PyTree:
        return OffPolicyCarry(
            self._encoder.init_carry(num_envs), self._action_head.init_noise(num_envs)
        )

    def act(
        self,
        policy: OffPolicyActorState,
        carry: PyTree,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        recurrent_carry, noise = carry
        actor = policy.actor if explore else policy.greedy_actor or policy.actor
        network = self.actor_layout.unflatten_parameters(actor)
        features = network.encoder.step(policy.statistics, observation, recurrent_carry)
        outputs = self.compute_actor_outputs(policy, network, features, key)
        action, noise, extras = self.select_action(
            policy, outputs, action_mask, noise, key, explore
        )
        return Decision(
            action, OffPolicyCarry(self._encoder.make_next_carry(features, action), noise), extras
        )

    def compute_actor_outputs(
        self, policy: OffPolicyActorState, network: ActorNetwork, features: Array, key: PRNGKeyArray
    ) -> Array:
        return network(features, key)

    def select_action(
        self,
        policy: OffPolicyActorState,
        outputs: Array,
        action_mask: Array,
        noise: Array | None,
        key: PRNGKeyArray,
        explore: bool,
    ) -> Decision:
        """Returns the action for the actor's `outputs`, with the next noise state as the carry."""
        if explore:
            is_warming_up = is_before(policy.steps, self.options.replay_options.warmup_steps)
            action, noise = self._action_head.sample_action(
                outputs, action_mask, noise, is_warming_up, key
            )
        else:
            action = self._action_head.select_greedy_action(outputs, action_mask)
        # Exposes a NaN to the finiteness check, which selecting a discrete action would hide.
        extras = {"logit": outputs[:, 0]} if action_mask.size else None
        return Decision(action, noise, extras)

    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = state
        step_count = trajectory.reward.size
        policy = policy._replace(
            statistics=self._encoder.update_statistics(policy.statistics, trajectory.observation),
            steps=add_steps_saturating(policy.steps, step_count),
        )
        if learner.critic_statistics:
            critic_statistics = self._critic_encoder.update_statistics(
                learner.critic_statistics, trajectory.observation
            )
            learner = learner._replace(critic_statistics=critic_statistics)
        statistics = learner.reward_statistics.update_statistics(
            trajectory.reward, trajectory.terminated, self.options.discount
        )
        learner = learner._replace(reward_statistics=statistics)
        return AgentState(policy, self._convert_critics(learner, state.learner))

    def _convert_critics(
        self, learner: OffPolicyLearnerState, previous_learner: OffPolicyLearnerState
    ) -> OffPolicyLearnerState:
        """Rescales the critics' outputs to the new reward scale, or TD targets would be biased."""
        if self.options.reward_scale != "auto":
            return learner
        transform, previous_transform = (
            self.reward_scaler.get_transform(x.reward_statistics)
            for x in (learner, previous_learner)
        )
        previous_transform = previous_transform._replace(
            is_known=previous_transform.is_known & (learner.updates > 0)
        )
        correction = transform.get_correction(previous_transform)
        factors, shifts = (jnp.full(self.options.critics, x) for x in correction)
        critics, target_critics = (
            rescale_ensemble(
                self.critics_layout, flat_parameters, lambda x: x.critic, factors, shifts
            )
            for flat_parameters in (learner.critics, learner.target_critics)
        )
        return learner._replace(critics=critics, target_critics=target_critics)

    def _estimate_value(
        self,
        actor: FlatParameters[ActorNetwork],
        critics: CriticFunction,
        encode_features: Callable[..., Array],
        mask: Array,
        key: PRNGKeyArray,
        *,
        is_target: bool,
    ) -> tuple[Array, Array]:
        network = self.actor_layout.unflatten_parameters(actor)
        outputs = network(encode_features(network.encoder, is_next=is_target), key)
        return self._action_head.estimate_value(critics, outputs, mask, key, is_target=is_target)

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        return self.learn_with_regulariser(state, batch, key, 0.0, 0.0)

    def learn_with_regulariser(
        self,
        state: AgentState,
        batch: Windows,
        key: PRNGKeyArray,
        auxiliary_gradient: Vector | float,
        penalty: Array | float,
    ) -> Learned:
        """Updates the critics, the actor and the target networks on `batch`.

        Both gradients are taken at the parameters before the update, so they share the critics'
        features. `auxiliary_gradient` is added to the actor's gradient, and `penalty` is subtracted
        from the scaled rewards, [n_step, transitions].
        """
        policy, learner = state
        options, transitions = self.options, self._reader.read_transitions(batch)
        transform = self.reward_scaler.get_transform(learner.reward_statistics)
        reward, metrics = self._sum_scaled_rewards(
            learner.reward_statistics, transform, transitions, penalty
        )
        metrics |= self._critics_optimizer.get_metrics(learner.optimizer)
        encode_features = partial(self._reader.encode_observations, policy.statistics, batch)
        encode_critic_features = partial(
            self._reader.encode_observations, learner.critic_statistics or policy.statistics, batch
        )
        target_key, actor_key = split_key(key)
        temperature = learner.actor.temperature.value if self._temperature else 0.0

        target_network = self.critics_layout.unflatten_parameters(learner.target_critics)
        target_critics = partial(
            target_network.critic, encode_critic_features(target_network.encoder, is_next=True)
        )
        target_actor = policy.actor if self._temperature else learner.target_actor
        value, entropy = self._estimate_value(
            target_actor,
            target_critics,
            encode_features,
            transitions.next_action_mask,
            target_key,
            is_target=True,
        )
        target = reward + transitions.discount_value(value + temperature * entropy)

        def compute_critic_loss(
            flat_parameters: FlatParameters[CriticNetwork],
        ) -> tuple[Array, tuple[Array, Array]]:
            network = self.critics_layout.unflatten_parameters(flat_parameters)
            critic_features = encode_critic_features(network.encoder, is_next=False)
            q_values = self._action_head.compute_q_values(
                partial(network.critic, critic_features), transitions.action
            )
            losses = sum(
                self._value_head.compute_loss(value[:, None], target) for value in q_values
            )
            return options.value_weight * transitions.compute_mean(
                transitions.importance_weight * losses
            ), (critic_features, q_values)

        compute_gradient = jax.value_and_grad(compute_critic_loss, has_aux=True)
        (loss, (critic_features, q_values)), gradient = compute_gradient(learner.critics)
        step_output = self._critics_optimizer.step(learner.critics, gradient, learner.optimizer)
        critics = partial(
            self.critics_layout.unflatten_parameters(learner.critics).critic, critic_features
        )

        def compute_actor_loss(
            flat_parameters: FlatParameters[ActorNetwork],
        ) -> tuple[Array, Array]:
            value, entropy = self._estimate_value(
                flat_parameters,
                critics,
                encode_features,
                transitions.action_mask,
                actor_key,
                is_target=False,
            )
            return self._compute_actor_loss(transitions, value + temperature * entropy), entropy

        step_actor = partial(self._step_actor, compute_actor_loss, auxiliary_gradient, transitions)
        actor, actor_learner = update_periodically(
            learner.updates, options.policy_delay, step_actor, policy.actor, learner.actor
        )

        tau = get_target_rate(learner.updates, options.target_rate, options.target_period)
        learner = learner._replace(
            critics=step_output.parameters,
            target_critics=optax.incremental_update(
                step_output.parameters, learner.target_critics, tau
            ),
            target_actor=None
            if self._temperature
            else optax.incremental_update(actor, target_actor, tau),
            optimizer=step_output.state,
            actor=actor_learner,
            updates=learner.updates + 1,
        )
        error_sum = jnp.asarray(sum(jnp.abs(value - target) for value in q_values))
        td_errors = error_sum / options.critics
        metrics |= self._get_metrics(
            transitions, transform, actor_learner, loss, q_values[0], td_errors
        )
        if self._temperature:
            metrics["learner/temperature"] = jnp.asarray(temperature)
        window_errors = self._reader.compute_window_errors(batch, td_errors)
        return Learned(AgentState(policy._replace(actor=actor), learner), metrics, window_errors)

    def _get_metrics(
        self,
        transitions: TransitionBatch,
        transform: RewardTransform,
        actor_learner: ActorLearnerState,
        critic_loss: Array,
        q_value: Array,
        td_errors: Array,
    ) -> dict[str, Array]:
        losses = {
            "loss/critics": critic_loss,
            "loss/total": critic_loss + actor_learner.metrics["loss/actor"],
        }
        value_metrics = self._get_value_metrics(transitions, transform, q_value, td_errors)
        return actor_learner.metrics | losses | value_metrics

    def _compute_actor_loss(self, transitions: TransitionBatch, soft_value: Array) -> Array:
        objective = transitions.compute_mean(transitions.importance_weight * soft_value)
        return -self.options.actor_weight * objective

    def _step_actor(
        self,
        compute_actor_loss: Callable[[FlatParameters[ActorNetwork]], tuple[Array, Array]],
        auxiliary_gradient: Vector | float,
        transitions: TransitionBatch,
        actor: FlatParameters[ActorNetwork],
        learner: ActorLearnerState,
    ) -> tuple[FlatParameters[ActorNetwork], ActorLearnerState]:
        (loss, entropy), gradient = jax.value_and_grad(compute_actor_loss, has_aux=True)(actor)
        return self._apply_actor_gradient(
            actor, learner, gradient.vector + auxiliary_gradient, loss, entropy, transitions
        )

    def _apply_actor_gradient[Network](
        self,
        actor: FlatParameters[Network],
        learner: ActorLearnerState,
        gradient: Vector,
        loss: Array,
        entropy: Array,
        transitions: TransitionBatch,
    ) -> tuple[FlatParameters[Network], ActorLearnerState]:
        """Takes one optimiser step for the actor, and one for any temperature."""
        step_output = self._actor_optimizer.step(actor, gradient, learner.optimizer)
        metrics, temperature = {"loss/actor": loss}, None
        if self._temperature and learner.temperature:
            target_entropy = self._temperature.compute_target_entropy(
                self._action_head.compute_max_discrete_entropy(transitions.action_mask)
            )
            excess_entropy = transitions.compute_mean(
                transitions.importance_weight * (entropy - target_entropy)
            )
            temperature = self._temperature.step(learner.temperature, excess_entropy)
            metrics["learner/entropy"] = transitions.compute_mean(entropy)
            metrics["learner/entropy_target"] = transitions.compute_mean(target_entropy)
        return step_output.parameters, ActorLearnerState(step_output.state, temperature, metrics)
