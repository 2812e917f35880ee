"""Intrinsic curiosity module (ICM; Pathak et al., 2017) for on-policy and off-policy agents.

The wrapper only modifies the training rewards, so the policy contains no ICM state.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from plywise.agents.components.options import ModelFreeOptions
from plywise.core.agent import Agent, AgentState, AgentWrapper, Learned
from plywise.core.flat_parameters import FlatParameters
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.distributions import MultiCategorical
from plywise.maths.running_statistics import get_adaptive_rate, merge_moments
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import (
    EncoderStatistics,
    ObservationEncoder,
    encode_action_features,
)
from plywise.networks.optimizers import Optimizer
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows

AVERAGING_WINDOW, MAX_NORMALISED_BONUS = 8, 5.0
MINIBATCH_SIZE = 128
"""Approximate minibatch size of the ICM's single epoch over an on-policy rollout."""


class TransitionBatch(NamedTuple):
    observation: Array
    action: Array
    next_observation: Array
    is_valid: Array


class CuriosityNetwork(eqx.Module):
    encoder: ObservationEncoder
    representation: MLP | None
    """Maps the encoder's output to learned features. Without it, that output is predicted."""
    forward_model: MLP
    inverse_model: MLP | None
    """None if `representation` is None, because its only purpose is to train that network."""


class CuriosityState(NamedTuple):
    parameters: FlatParameters[CuriosityNetwork]
    optimizer: optax.OptState
    statistics: EncoderStatistics
    batches: Float[Array, ""]
    """Number of batches merged into `mean` and `variance`, the moments of the forward error."""
    mean: Float[Array, ""]
    variance: Float[Array, ""]


class CuriosityLearnerState(NamedTuple):
    inner: PyTree
    curiosity: CuriosityState


def add_curiosity(agent: Agent, options: ModelFreeOptions, spec: Spec) -> Agent:
    """Returns `agent`, wrapped if the option `curiosity` is set."""
    return CuriosityWrapper(agent, options, spec) if options.curiosity_options.curiosity else agent


class CuriosityWrapper(AgentWrapper):
    """Adds an intrinsic reward to each batch before the agent `inner` learns from it."""

    def __init__(self, inner: Agent, options: ModelFreeOptions, spec: Spec):
        super().__init__(inner)
        self._options, self._action_codec = options.curiosity_options, spec.actions
        layout = options.encoder_options.image_layout
        self._encoder = ObservationEncoder(
            spec, layout, normalise=True, memory_size=0, scale_flags=True
        )
        hidden_sizes, action_size = (
            self._options.curiosity_hidden_sizes,
            spec.actions.feature_size,
        )
        feature_size = self._options.get_curiosity_feature_size(self._encoder)

        def make_mlp(input_size: int, output_size: int) -> MLP:
            return MLP([input_size, *hidden_sizes, output_size], "relu")

        predicted_size = feature_size or self._encoder.size
        self._layout = ParameterLayout(
            CuriosityNetwork(
                self._encoder,
                representation=make_mlp(self._encoder.size, feature_size) if feature_size else None,
                forward_model=make_mlp(predicted_size + action_size, predicted_size),
                inverse_model=make_mlp(2 * feature_size, action_size) if feature_size else None,
            )
        )
        learning_rate = self._options.curiosity_learning_rate
        self._optimizer = Optimizer(
            "adam", learning_rate=learning_rate, half_life=0, l2=0, max_norm=None
        )

    def init_learner(self, policy: PyTree, key: PRNGKeyArray) -> CuriosityLearnerState:
        parameters, zero = self._layout.init(jax.random.fold_in(key, 1)), jnp.float32(0)
        optimizer, statistics = self._optimizer.init(parameters), self._encoder.init_statistics()
        icm_state = CuriosityState(parameters, optimizer, statistics, zero, zero, zero)
        return CuriosityLearnerState(self.inner.init_learner(policy, key), icm_state)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        learner, icm_state = state.learner
        icm_state = icm_state._replace(
            statistics=self._encoder.update_statistics(icm_state.statistics, trajectory.observation)
        )
        inner_state = self.inner.observe(AgentState(state.policy, learner), trajectory)
        return AgentState(inner_state.policy, CuriosityLearnerState(inner_state.learner, icm_state))

    def compute_errors(
        self,
        parameters: FlatParameters[CuriosityNetwork],
        statistics: EncoderStatistics,
        transitions: TransitionBatch,
    ) -> dict[str, Array]:
        """Returns the forward and inverse model losses of each transition, [batch].

        Only the inverse loss backpropagates into the feature network.
        """
        network = self._layout.unflatten_parameters(parameters)
        observations = jnp.concatenate([transitions.observation, transitions.next_observation])
        features = network.encoder.step(statistics, observations, None).T
        features = network.representation(features) if network.representation else features
        current_features, next_features = jnp.split(jax.lax.stop_gradient(features), 2, axis=1)
        action = encode_action_features(self._action_codec, transitions.action)
        prediction = network.forward_model(jnp.concatenate([current_features, action.T]))
        errors = {"loss/forward": 0.5 * ((prediction - next_features) ** 2).mean(0)}
        if network.inverse_model:
            prediction = network.inverse_model(jnp.concatenate(jnp.split(features, 2, axis=1))).T
            sizes, logit_count = self._action_codec.sizes, sum(self._action_codec.sizes)
            categorical = MultiCategorical.from_logits(
                prediction[:, :logit_count], jnp.ones_like(prediction[:, :logit_count], bool), sizes
            )
            squared_errors = (
                0.5
                * (prediction - action)[:, logit_count:] ** 2
                / max(1, self._action_codec.dimensions)
            )
            discrete_actions, _ = self._action_codec.split_components(transitions.action)
            errors["loss/inverse"] = squared_errors.sum(1) - categorical.compute_log_probability(
                discrete_actions
            )
        return errors

    def _apply_gradient_step(
        self, icm_state: CuriosityState, transitions: TransitionBatch
    ) -> tuple[CuriosityState, dict[str, Array]]:
        """Returns the updated ICM state, and the per-transition errors before the update."""

        def compute_loss(
            parameters: FlatParameters[CuriosityNetwork],
        ) -> tuple[Array, dict[str, Array]]:
            errors = self.compute_errors(parameters, icm_state.statistics, transitions)
            return _compute_masked_mean(sum(errors.values()), transitions.is_valid), errors

        gradient, errors = jax.grad(compute_loss, has_aux=True)(icm_state.parameters)
        step_output = self._optimizer.step(icm_state.parameters, gradient, icm_state.optimizer)
        return icm_state._replace(
            parameters=step_output.parameters, optimizer=step_output.state
        ), errors

    def compute_bonus(
        self, icm_state: CuriosityState, error: Array, is_valid: Array
    ) -> tuple[CuriosityState, Array]:
        """Returns the state with updated error moments, and the intrinsic reward for `error`."""
        rate = get_adaptive_rate(icm_state.batches, AVERAGING_WINDOW) * is_valid.any()
        mean, variance = merge_moments(icm_state.mean, icm_state.variance, error, rate, is_valid)
        icm_state = icm_state._replace(
            batches=icm_state.batches + is_valid.any(), mean=mean, variance=variance
        )
        # Dividing by the standard deviation alone would clip all uncentred errors of similar size.
        centre = mean * self._options.curiosity_centred
        scale = jnp.maximum(jnp.sqrt(variance + (mean - centre) ** 2), 0.01 * mean + 1e-12)
        normalised_error = (error - centre) / scale
        return icm_state, self._options.curiosity_weight * normalised_error.clip(
            -MAX_NORMALISED_BONUS, MAX_NORMALISED_BONUS
        )

    def _train_on_trajectory(
        self, icm_state: CuriosityState, batch: Transition
    ) -> tuple[CuriosityState, dict[str, Array], Array]:
        """Trains for one epoch. Returns the state, the errors before training, and their mask."""
        arrays = (
            batch.observation,
            batch.action,
            batch.next_observation,
            jnp.ones_like(batch.terminated),
        )
        transitions = TransitionBatch(*(x.reshape(batch.reward.size, *x.shape[2:]) for x in arrays))
        errors = self.compute_errors(icm_state.parameters, icm_state.statistics, transitions)
        # Strided minibatches each span the whole rollout.
        minibatch_count = max(1, len(transitions.is_valid) // MINIBATCH_SIZE)
        minibatch_size = len(transitions.is_valid) // minibatch_count
        minibatches = jax.tree.map(
            lambda x: (
                x[: minibatch_size * minibatch_count]
                .reshape(minibatch_size, minibatch_count, *x.shape[1:])
                .swapaxes(0, 1)
            ),
            transitions,
        )
        icm_state, _ = jax.lax.scan(
            lambda carry, x: (self._apply_gradient_step(carry, x)[0], None), icm_state, minibatches
        )
        return icm_state, errors, transitions.is_valid

    def learn(self, state: AgentState, batch: Transition | Windows, key: PRNGKeyArray) -> Learned:
        learner, icm_state = state.learner
        if isinstance(batch, Transition):
            icm_state, errors, is_valid = self._train_on_trajectory(icm_state, batch)
            icm_state, bonus = self.compute_bonus(icm_state, errors["loss/forward"], is_valid)
            extrinsic_reward = batch.reward.ravel()
            batch = batch._replace(reward=batch.reward + bonus.reshape(batch.reward.shape))
        else:
            records, history_length = batch.rows, batch.same_episode.shape[1]
            in_episode = (
                jnp.arange(records.reward.shape[1] - history_length - 1)[None]
                < batch.steps[:, None]
            )
            # The replay buffer stores no terminal observation, so those transitions get no bonus.
            has_next_observation = in_episode & ~records.terminated[:, history_length:-1]
            arrays = (
                records.observation[:, history_length:-1],
                records.action[:, history_length:-1],
                records.observation[:, history_length + 1 :],
                has_next_observation,
            )
            transitions = TransitionBatch(
                *(x.reshape(has_next_observation.size, *x.shape[2:]) for x in arrays)
            )
            icm_state, errors = self._apply_gradient_step(icm_state, transitions)
            icm_state, bonus = self.compute_bonus(
                icm_state, errors["loss/forward"], transitions.is_valid
            )
            errors = {
                name: _compute_masked_mean(x, transitions.is_valid) for name, x in errors.items()
            }
            bonus, is_valid = jnp.where(transitions.is_valid, bonus, 0), in_episode.ravel()
            extrinsic_reward = records.reward[:, history_length:-1].ravel()
            reward = records.reward.at[:, history_length:-1].add(
                bonus.reshape(has_next_observation.shape)
            )
            batch = batch._replace(rows=records._replace(reward=reward))
        update_output = self.inner.learn(AgentState(state.policy, learner), batch, key)
        rewards = {
            "extrinsic": extrinsic_reward,
            "intrinsic": bonus,
            "overall": extrinsic_reward + bonus,
        }
        metrics = {
            f"reward/{name}": _compute_masked_mean(x, is_valid) for name, x in rewards.items()
        }
        metrics |= {name: x.mean() for name, x in errors.items()}
        state = AgentState(
            update_output.state.policy,
            CuriosityLearnerState(update_output.state.learner, icm_state),
        )
        return update_output._replace(state=state, metrics=update_output.metrics | metrics)


def _compute_masked_mean(values: Array | float, is_valid: Array) -> Array:
    return jnp.where(is_valid, values, 0).sum() / jnp.maximum(is_valid.sum(), 1)
