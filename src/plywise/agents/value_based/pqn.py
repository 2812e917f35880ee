"""Parallelised Q-network (Gallici et al., 2025): Q(lambda) with no replay or target network."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.agents.components.curiosity import add_curiosity
from plywise.agents.components.joint_actions import JointActions
from plywise.agents.components.return_scaling import ReturnScaler, ReturnScalerState
from plywise.agents.components.value_heads import ScalarValueHead
from plywise.agents.on_policy.minibatches import (
    SequenceDataset,
    count_minibatches,
    find_episode_starts,
    sample_minibatch_indices,
)
from plywise.agents.on_policy.options import RolloutOptions
from plywise.agents.value_based import targets
from plywise.agents.value_based.exploration import EpsilonGreedy
from plywise.agents.value_based.network import QNetwork, rescale_q_values
from plywise.agents.value_based.options import (
    HAS_HIDDEN_LAYER,
    EpsilonGreedyOptions,
    QNetworkOptions,
)
from plywise.agents.value_based.policy import QCarry, QPolicy, QPolicyState
from plywise.core.agent import Agent, AgentState, Decision, Learned, Schedule
from plywise.core.flat_parameters import FlatParameters
from plywise.core.options import OptionGroup, option, override_default
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.losses import ErrorLoss
from plywise.maths.returns import compute_lambda_returns
from plywise.networks.mlp import Activation
from plywise.networks.observation_encoder import EncoderStatistics, RecurrentCarry


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQN(RolloutOptions):
    """Q-learning on each new rollout, with no replay buffer, for discrete actions."""

    run_defaults: ClassVar[dict[str, object]] = {
        "num_envs": 64,
        "steps": 1_000_000,
        "eval_every": 50_000,
        "log_every": 10_000,
    }

    network_options = OptionGroup(QNetworkOptions)
    epsilon_options = OptionGroup(EpsilonGreedyOptions)
    hidden_sizes: tuple[int, ...] = override_default(RolloutOptions, "hidden_sizes", (64, 64))
    activation: Activation = override_default(RolloutOptions, "activation", "relu")
    layer_norm: bool = override_default(QNetworkOptions, "layer_norm", True, HAS_HIDDEN_LAYER)
    learning_rate: float = override_default(RolloutOptions, "learning_rate", 1e-3)
    max_gradient_norm: float | None = override_default(RolloutOptions, "max_gradient_norm", 10.0)
    rollout_steps: int = override_default(RolloutOptions, "rollout_steps", 32)
    epsilon_steps: int = override_default(EpsilonGreedyOptions, "epsilon_steps", 200_000)
    final_epsilon: float = override_default(EpsilonGreedyOptions, "final_epsilon", 0.05)
    max_random_repeat: int = override_default(EpsilonGreedyOptions, "max_random_repeat", 1)
    epochs: int = option(2, "number of epochs over each rollout", low=1, high=1000)
    batch_size: int = option(
        128, "minibatch size, in steps, rounded to divide a rollout evenly", low=1
    )
    q_lambda: float = option(
        0.8, "lambda of the Q(lambda) return; 0 gives one-step Q-learning", low=0, high=1
    )
    value_loss: ErrorLoss = option("squared", "loss function of the TD error")

    @property
    def has_layer_norm(self) -> bool:
        return self.layer_norm

    def build(self, spec: Spec) -> Agent:
        return add_curiosity(PQNAgent(self, spec), self, spec)


class PQNLearnerState(NamedTuple):
    optimizer: optax.OptState
    scaler: ReturnScalerState


class PQNSamples(NamedTuple):
    action: Array
    target: Float[Array, " *batch"]
    previous_action: Float[Array, "*batch features"] | None = None
    is_first: Bool[Array, " *batch"] | None = None


class PQNAgent:
    def __init__(self, options: PQN, spec: Spec):
        self.options, encoder = options, options.make_encoder(spec)
        self.input_descriptions = encoder.input_descriptions
        actions = JointActions(spec.actions, "PQN")
        network = QNetwork(
            encoder,
            options.hidden_sizes,
            options.activation,
            options.network_options,
            actions.count,
        )
        exploration = EpsilonGreedy(options.epsilon_options, actions.count)
        self.q_policy = QPolicy(network, actions, exploration)
        self.value_head = ScalarValueHead(options.value_loss, axis=-2)
        self.scaler = ReturnScaler(options.reward_scale, options.discount)
        self._optimizer = options.make_optimizer()

    def _count_minibatches(self, step_count: int) -> int:
        return count_minibatches(step_count, self.options.batch_size, self.options.sequence_steps)

    def schedule(self, num_envs: int) -> Schedule:
        step_count = num_envs * self.options.rollout_steps
        update_count = self.options.epochs * self._count_minibatches(step_count)
        return Schedule(self.options.rollout_steps, update_count / step_count)

    def init_policy(self, key: PRNGKeyArray) -> QPolicyState:
        return self.q_policy.init_state(key)

    def init_learner(self, policy: QPolicyState, key: PRNGKeyArray) -> PQNLearnerState:
        return PQNLearnerState(self._optimizer.init(policy.network), self.scaler.init())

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
        action, next_carry, extras = self.q_policy.act(
            self.value_head, policy, carry, observation, action_mask, key, explore=explore
        )
        extras = extras._replace(carry=carry.recurrent, next_carry=next_carry.recurrent)
        return Decision(action, next_carry, extras)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        return state._replace(policy=self.q_policy.update_statistics(state.policy, trajectory))

    def _update_scale(self, state: AgentState, trajectory: Transition) -> AgentState:
        """Adds the rewards to the statistics, and converts the Q-values to the new units."""
        (policy, learner), scaler = state, self.scaler
        if self.options.reward_scale != "auto":
            return state
        rewards, terminated = trajectory.reward, trajectory.terminated
        scaler_state = scaler.update_rewards(learner.scaler, rewards, terminated)
        scaler_state = scaler.update_returns(
            scaler_state, rewards, terminated, trajectory.truncated
        )
        previous_transform = scaler.get_transform(learner.scaler)
        correction = scaler.get_transform(scaler_state).get_correction(previous_transform)
        network = rescale_q_values(self.q_policy.layout, policy.network, *correction)
        return AgentState(policy._replace(network=network), learner._replace(scaler=scaler_state))

    def compute_targets(
        self, policy: QPolicyState, trajectory: Transition, rewards: Float[Array, "time envs"]
    ) -> Float[Array, "time envs"]:
        """Returns the Q(lambda) returns of the scaled `rewards`, with the Q-values of `policy`."""
        network = self.q_policy.layout.unflatten_parameters(policy.network)

        def compute_max_q(step: tuple[Array, Array, RecurrentCarry | None]) -> Array:
            observation, action_mask, carry = step
            outputs = network(network.encoder.step(policy.statistics, observation, carry))
            mask = self.q_policy.actions.expand_mask(action_mask).T
            return targets.select_greedy_outputs(outputs, outputs[:, 0], mask)[0]

        next_values = jax.lax.map(
            compute_max_q,
            (
                trajectory.next_observation,
                trajectory.next_action_mask,
                trajectory.extras.next_carry,
            ),
        )
        return compute_lambda_returns(
            rewards,
            next_values,
            trajectory.terminated,
            trajectory.truncated,
            discount=self.options.discount,
            trace_lambda=self.options.q_lambda,
        )

    def _compute_loss(
        self,
        parameters: FlatParameters[QNetwork],
        statistics: EncoderStatistics,
        sequences: SequenceDataset[PQNSamples],
        indices: Int[Array, " sequences"] | None,
    ) -> tuple[Array, Array]:
        """Returns the loss of a minibatch, and its mean loss, Q-value and absolute error."""
        observation, samples, (recurrent_inputs,) = sequences.get_minibatch(indices)
        network = self.q_policy.layout.unflatten_parameters(parameters)
        features = network.encoder(statistics, observation, recurrent_inputs)
        outputs = targets.select_outputs(
            network(features.reshape(-1, network.encoder.size)),
            self.q_policy.actions.encode_one_hot(samples.action).T,
        )
        losses = self.value_head.compute_loss(outputs, samples.target)
        errors = self.value_head.compute_error(outputs, samples.target)
        return losses.mean(), jnp.stack([losses, outputs[0], errors]).mean(1)

    def learn(self, state: AgentState, batch: Transition, key: PRNGKeyArray) -> Learned:
        (policy, learner), options = self._update_scale(state, batch), self.options
        transform = self.scaler.get_transform(learner.scaler)
        rewards, is_clipped = self.scaler.reward_scaler.clip_and_shift_rewards(
            learner.scaler.rewards, transform, batch.reward, batch.terminated
        )
        samples = PQNSamples(
            batch.action, self.compute_targets(policy, batch, rewards / transform.scale)
        )
        if carry := batch.extras.carry:
            samples = samples._replace(
                previous_action=carry.action, is_first=find_episode_starts(batch)
            )
        sequences = SequenceDataset(
            batch.observation, samples, (carry and carry.state,), options.sequence_steps
        )
        minibatch_count = self._count_minibatches(batch.reward.size)

        def update_on_minibatch(
            carry: tuple[FlatParameters[QNetwork], optax.OptState], indices: Array | None
        ) -> tuple[tuple[FlatParameters[QNetwork], optax.OptState], Array]:
            parameters, optimizer_state = carry
            gradient, terms = jax.grad(self._compute_loss, has_aux=True)(
                parameters, policy.statistics, sequences, indices
            )
            step_output = self._optimizer.step(parameters, gradient, optimizer_state)
            return step_output[:2], jnp.append(terms, step_output.gradient_norm)

        (network, optimizer_state), terms = jax.lax.scan(
            update_on_minibatch,
            (policy.network, learner.optimizer),
            sample_minibatch_indices(
                key, sequences.sequence_count, options.epochs, minibatch_count
            ),
            length=options.epochs * minibatch_count,
        )
        loss, value, td_error, gradient_norm = terms.mean(0)
        metrics = self._optimizer.get_metrics(learner.optimizer) | {
            "loss/total": loss,
            "learner/value": transform.value_offset + value * transform.scale,
            "learner/td_error": td_error * transform.scale,
            "learner/gradient_norm": gradient_norm,
            "learner/epsilon": self.q_policy.exploration.compute_epsilon(policy.steps),
        }
        if options.reward_scale == "auto":
            metrics["learner/clipped_rewards"] = is_clipped.mean()
        state = AgentState(
            policy._replace(network=network), learner._replace(optimizer=optimizer_state)
        )
        return Learned(state, metrics)
