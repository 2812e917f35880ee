"""Deep Q-network (Mnih et al., 2015), with the extensions of Rainbow and Munchausen DQN."""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.components.joint_actions import JointActions
from plywise.agents.components.return_scaling import (
    SUPPORT_LIMIT,
    ReturnScaler,
    ReturnScalerState,
    make_categorical_head,
)
from plywise.agents.components.value_heads import (
    ScalarValueHead,
    ValueHead,
)
from plywise.agents.off_policy.base import TDAgent
from plywise.agents.off_policy.options import TDOptions
from plywise.agents.off_policy.transitions import TransitionBatch
from plywise.agents.options import ReplayOptions
from plywise.agents.value_based import targets
from plywise.agents.value_based.exploration import EpsilonGreedy, QValues
from plywise.agents.value_based.network import QNetwork, QOutputs, rescale_q_values
from plywise.agents.value_based.options import (
    HAS_HIDDEN_LAYER,
    EpsilonGreedyOptions,
    QNetworkOptions,
)
from plywise.agents.value_based.policy import QCarry, QPolicy, QPolicyState
from plywise.core.agent import Agent, AgentState, Decision, Learned
from plywise.core.flat_parameters import FlatParameters
from plywise.core.option_conditions import Condition, is_set
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.prng import split_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.losses import ErrorLoss
from plywise.maths.schedules import MAX_STEPS, get_target_rate
from plywise.replay.windows import Windows

WARMUP_ONLY_EXPLORATION = EpsilonGreedyOptions(
    initial_epsilon=0, final_epsilon=0, max_random_repeat=1
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(TDOptions):
    """Sample-efficient Q-learning from replay, with Rainbow's extensions, for discrete actions."""

    run_defaults: ClassVar[dict[str, object]] = {"num_envs": 8, "steps": 200_000}

    network_options = OptionGroup(QNetworkOptions)
    epsilon_options = OptionGroup(
        EpsilonGreedyOptions, active_when=Condition(lambda x: not x.noisy, "when noisy is set")
    )
    hidden_sizes: tuple[int, ...] = override_default(TDOptions, "hidden_sizes", (64, 64))
    layer_norm: bool = override_default(QNetworkOptions, "layer_norm", True, HAS_HIDDEN_LAYER)
    learning_rate: float = override_default(TDOptions, "learning_rate", 2e-3)
    n_step: int = override_default(TDOptions, "n_step", 3)
    target_rate: float = override_default(TDOptions, "target_rate", 0.05)
    batch_size: int = override_default(ReplayOptions, "batch_size", 128)
    warmup_steps: int = override_default(ReplayOptions, "warmup_steps", 1000)
    updates_per_step: float = override_default(ReplayOptions, "updates_per_step", 0.125)
    rollout_steps: int = override_default(ReplayOptions, "rollout_steps", 8)
    double_q: bool = option(
        False, "Double DQN: the online network selects the action that the target network evaluates"
    )
    value_loss: ErrorLoss = option(
        "squared",
        "loss function of the TD error",
        active_when=Condition(lambda x: not x.distributional, "when distributional is set"),
    )
    distributional: bool = option(False, "learns a categorical distribution of returns (C51)")
    atoms: int = option(
        51,
        "number of atoms of the return distribution",
        low=2,
        high=1000,
        active_when=is_set("distributional"),
    )
    munchausen: bool = option(
        True, "Munchausen DQN: soft targets, with the scaled log-policy added to the reward"
    )
    munchausen_temperature: float = option(
        0.03,
        "softmax temperature (tau) of Munchausen DQN, in multiples of the root mean square reward, "
        "or in scaled reward units if reward_scale is numeric",
        above=0,
        active_when=is_set("munchausen"),
    )
    munchausen_weight: float = option(
        0.9,
        "coefficient (alpha) of the log-policy term of Munchausen DQN",
        low=0,
        high=1,
        active_when=is_set("munchausen"),
    )
    noisy: bool = option(
        False, "explores with learned parameter noise (NoisyNet) instead of epsilon-greedy"
    )
    noise_scale: float = option(
        0.5,
        "initial standard deviation (sigma 0) of the parameter noise, times sqrt(layer inputs)",
        above=0,
        active_when=is_set("noisy"),
    )

    @property
    def has_layer_norm(self) -> bool:
        return self.layer_norm

    def build(self, spec: Spec) -> Agent:
        return add_curiosity(DQNAgent(self, spec), self, spec)


class DQNLearnerState(NamedTuple):
    target_network: FlatParameters[QNetwork]
    optimizer: optax.OptState
    updates: Int[Array, ""]
    scaler: ReturnScalerState


class DQNAgent(TDAgent):
    options: DQN

    def __init__(self, options: DQN, spec: Spec):
        super().__init__(options, spec)
        actions = JointActions(spec.actions, "DQN")
        network = QNetwork(
            self._encoder,
            options.hidden_sizes,
            options.activation,
            options.network_options,
            actions.count,
            value_size=options.atoms if options.distributional else 1,
            noise_scale=options.noise_scale * options.noisy,
        )
        epsilon_options = WARMUP_ONLY_EXPLORATION if options.noisy else options.epsilon_options
        exploration = EpsilonGreedy(epsilon_options, actions.count, options.warmup_steps)
        self.q_policy = QPolicy(network, actions, exploration)
        self.scaler = ReturnScaler(options.reward_scale, options.discount, self._bonus_scale)
        self._optimizer = options.make_optimizer()

    @property
    def value_head(self) -> ValueHead:
        if not self.options.distributional:
            return ScalarValueHead(self.options.value_loss, axis=-2)
        return make_categorical_head(self.options.atoms)

    def init_policy(self, key: PRNGKeyArray) -> QPolicyState:
        return self.q_policy.init_state(key)

    def init_learner(self, policy: QPolicyState, key: PRNGKeyArray) -> DQNLearnerState:
        optimizer = self._optimizer.init(policy.network)
        return DQNLearnerState(policy.network, optimizer, jnp.int32(0), self.scaler.init())

    def init_carry(self, num_envs: int) -> QCarry:
        return self.q_policy.init_carry(num_envs)

    def act(
        self,
        policy: QPolicyState,
        carry: QCarry,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        explore: bool,
    ) -> Decision:
        return self.q_policy.act(
            self.value_head, policy, carry, observation, action_mask, key, explore=explore
        )

    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        policy, learner = state
        scaler_state = self.scaler.update_rewards(
            learner.scaler, trajectory.reward, trajectory.terminated
        )
        policy = self.q_policy.update_statistics(policy, trajectory)
        return AgentState(policy, learner._replace(scaler=scaler_state))

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        previous_transform = self.scaler.get_transform(state.learner.scaler)
        policy, learner = super().observe(state, trajectory)
        if self._is_dataset(trajectory):
            # A dataset counts towards `warmup_steps`, but not towards `epsilon_steps`.
            max_steps = jnp.maximum(state.policy.steps, min(self.options.warmup_steps, MAX_STEPS))
            policy = policy._replace(steps=jnp.minimum(policy.steps, max_steps))
        scaler_state = self.scaler.update_returns(
            learner.scaler, trajectory.reward, trajectory.terminated, trajectory.truncated
        )
        learner = learner._replace(scaler=scaler_state)
        if self.options.reward_scale != "auto" or self.options.distributional:
            return AgentState(policy, learner)
        # The Q-values are converted to the new units, or every TD target would be biased.
        previous_transform = previous_transform._replace(
            is_known=previous_transform.is_known & (learner.updates > 0)
        )
        correction = self.scaler.get_transform(scaler_state).get_correction(previous_transform)
        network, target_network = (
            rescale_q_values(self.q_policy.layout, parameters, *correction)
            for parameters in (policy.network, learner.target_network)
        )
        return AgentState(
            policy._replace(network=network), learner._replace(target_network=target_network)
        )

    def compute_target(
        self,
        transitions: TransitionBatch,
        reward: Float[Array, " batch"],
        q_values: QValues,
        next_q_values: QValues,
        next_outputs: QOutputs,
        reward_unit: Array,
    ) -> tuple[Array, Float[Array, " batch"]]:
        """Returns the value head's TD target, and its mean before any projection.

        `reward` is the scaled n-step reward, and `q_values` belong to the first observation. At the
        bootstrap observation, `next_q_values` select among the target network's `next_outputs`.
        `reward_unit` is the root mean square reward in the units of the Q-values.
        """
        options, actions, head = self.options, self.q_policy.actions, self.value_head
        next_mask = actions.expand_mask(transitions.next_action_mask).T
        if options.munchausen:
            temperature = options.munchausen_temperature * reward_unit
            mask = actions.expand_mask(transitions.action_mask).T
            log_policy = targets.compute_log_policy(q_values, mask, temperature)
            is_taken = actions.encode_one_hot(transitions.action).T
            penalty = -temperature * jnp.where(is_taken, log_policy, 0).sum(0)
            penalty = jnp.minimum(penalty, targets.MAX_MUNCHAUSEN_PENALTY * reward_unit)
            next_log_policy = targets.compute_log_policy(next_q_values, next_mask, temperature)
            next_policy = jnp.exp(next_log_policy)
            entropy = -(next_policy * next_log_policy).sum(0)
            reward += transitions.discount_value(temperature * entropy)
            reward -= options.munchausen_weight * penalty
            outputs = targets.mix_outputs(next_outputs, next_policy)
        else:
            outputs = targets.select_greedy_outputs(next_outputs, next_q_values, next_mask)
        mean_target = reward + transitions.discount_value(head.decode_value(outputs))
        if not options.distributional:
            return mean_target, mean_target
        target = head.compute_target(reward, transitions.bootstrap_discount, outputs[None])
        return target, mean_target

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        (policy, learner), options, head = state, self.options, self.value_head
        transitions, statistics = self._reader.read_transitions(batch), learner.scaler.rewards
        transform = self.scaler.get_transform(learner.scaler)
        reward_unit = self.reward_scaler.get_transform(statistics).scale / transform.scale
        reward, metrics = self._sum_scaled_rewards(statistics, transform, transitions)
        keys = split_key(key, 3) if options.noisy else [key] * 3

        def compute_outputs(
            parameters: FlatParameters[QNetwork], key: PRNGKeyArray, *, is_next: bool
        ) -> QOutputs:
            network = self.q_policy.layout.unflatten_parameters(parameters)
            features = self._reader.encode_observations(
                policy.statistics, batch, network.encoder, is_next=is_next
            )
            return network(features, network.sample_noise(key, 1))

        next_outputs = selecting_outputs = compute_outputs(
            learner.target_network, keys[0], is_next=True
        )
        if options.double_q:
            selecting_outputs = compute_outputs(policy.network, keys[1], is_next=True)
        compute_target = partial(
            self.compute_target,
            transitions,
            reward,
            next_q_values=head.decode_value(selecting_outputs),
            next_outputs=next_outputs,
            reward_unit=reward_unit,
        )
        is_taken = self.q_policy.actions.encode_one_hot(transitions.action).T

        def compute_loss(parameters: FlatParameters[QNetwork]) -> tuple[Array, tuple[Array, ...]]:
            all_outputs = compute_outputs(parameters, keys[2], is_next=False)
            target, mean_target = compute_target(
                head.decode_value(jax.lax.stop_gradient(all_outputs))
            )
            outputs = targets.select_outputs(all_outputs, is_taken)
            losses = transitions.importance_weight * head.compute_loss(outputs, target)
            return transitions.compute_mean(losses), (outputs, target, mean_target)

        compute_gradient = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, (outputs, target, mean_target)), gradient = compute_gradient(policy.network)
        step_output = self._optimizer.step(policy.network, gradient, learner.optimizer)

        value = head.decode_value(outputs)
        metrics |= self._optimizer.get_metrics(learner.optimizer) | {"loss/total": loss}
        metrics |= self._get_value_metrics(
            transitions, transform, value, jnp.abs(value - mean_target)
        )
        if not options.noisy:
            metrics["learner/epsilon"] = self.q_policy.exploration.compute_epsilon(policy.steps)
        scaler_state = learner.scaler
        if options.distributional:
            mean_target = jnp.where(transitions.sample_weight > 0, mean_target, 0)
            scaler_state = self.scaler.include_targets(scaler_state, mean_target)
            metrics["learner/clipped_targets"] = transitions.compute_mean(
                jnp.abs(mean_target) > SUPPORT_LIMIT
            )

        tau = get_target_rate(learner.updates, options.target_rate, options.target_period)
        learner = DQNLearnerState(
            optax.incremental_update(step_output.parameters, learner.target_network, tau),
            step_output.state,
            learner.updates + 1,
            scaler_state,
        )
        errors = self._reader.compute_window_errors(batch, head.compute_error(outputs, target))
        state = AgentState(policy._replace(network=step_output.parameters), learner)
        return Learned(state, metrics, errors)
