"""The Q-networks of IQL and TD3+BC, with their targets and reward scaling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.off_policy.networks import CriticNetwork
from plywise.agents.off_policy.transitions import TransitionReader
from plywise.agents.offline.agent import Metrics
from plywise.agents.offline.options import OfflineCriticOptions
from plywise.core.flat_parameters import FlatParameters
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.losses import compute_error_loss
from plywise.maths.running_statistics import RewardStatistics
from plywise.maths.schedules import get_target_rate
from plywise.networks.ensemble import Ensemble
from plywise.networks.mlp import Activation
from plywise.networks.observation_encoder import (
    EncoderStatistics,
    ObservationEncoder,
    encode_action_features,
)
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import Windows

type CriticParameters = FlatParameters[CriticNetwork]


class ScalarEnsemble:
    """Maps the observations of a batch, and `extra_size` more inputs, to one value per member."""

    def __init__(
        self,
        reader: TransitionReader,
        encoder: ObservationEncoder,
        extra_size: int,
        hidden_sizes: tuple[int, ...],
        activation: Activation,
        *,
        member_count: int,
        layer_norm: bool,
    ):
        sizes = [encoder.size + extra_size, *hidden_sizes, 1]
        ensemble = Ensemble(
            sizes, member_count, activation, output_scale=0.1, layer_norm=layer_norm
        )
        self._reader, self.layout = reader, ParameterLayout(CriticNetwork(encoder, ensemble))

    def __call__(
        self,
        parameters: CriticParameters,
        statistics: EncoderStatistics,
        batch: Windows,
        extra_inputs: Float[Array, "transitions extra"] | None,
        *,
        is_next: bool,
    ) -> Float[Array, "members transitions"]:
        network = self.layout.unflatten_parameters(parameters)
        features = self._reader.encode_observations(
            statistics, batch, network.encoder, is_next=is_next
        )
        return network.critic(features, extra_inputs)[..., 0]


class CriticState(NamedTuple):
    parameters: CriticParameters
    target_parameters: CriticParameters
    optimizer: optax.OptState
    updates: Int[Array, ""]
    reward_statistics: RewardStatistics


class Critics:
    """Q(s, a) in scaled reward units. The action is one-hot vectors and continuous values."""

    def __init__(
        self,
        options: OfflineCriticOptions,
        spec: Spec,
        reader: TransitionReader,
        encoder: ObservationEncoder,
    ):
        self._options, self._reader, self._action_codec = options, reader, spec.actions
        self.network = ScalarEnsemble(
            reader,
            encoder,
            spec.actions.feature_size,
            options.hidden_sizes,
            options.activation,
            member_count=options.critics,
            layer_norm=options.critic_layer_norm,
        )
        self._optimizer = options.make_optimizer()
        self._reward_scaler = RewardScaler(options.reward_scale, options.discount)

    def init(self, key: PRNGKeyArray) -> CriticState:
        parameters = self.network.layout.init(key)
        optimizer_state = self._optimizer.init(parameters)
        return CriticState(
            parameters, parameters, optimizer_state, jnp.int32(0), RewardStatistics.init()
        )

    def update_statistics(self, state: CriticState, trajectory: Transition) -> CriticState:
        statistics = state.reward_statistics.update_statistics(
            trajectory.reward, trajectory.terminated, self._options.discount
        )
        return state._replace(reward_statistics=statistics)

    def predict_logged_values(
        self, parameters: CriticParameters, statistics: EncoderStatistics, batch: Windows
    ) -> Float[Array, "critics transitions"]:
        """Returns the Q-values of the logged actions."""
        action = self._reader.read_transitions(batch).action
        features = encode_action_features(self._action_codec, action)
        return self.network(parameters, statistics, batch, features, is_next=False)

    def update(
        self,
        state: CriticState,
        statistics: EncoderStatistics,
        batch: Windows,
        next_value: Float[Array, " transitions"],
    ) -> tuple[CriticState, Metrics]:
        """Takes one step towards the TD targets that bootstrap from `next_value`."""
        options, transitions = self._options, self._reader.read_transitions(batch)
        transform = self._reward_scaler.get_transform(state.reward_statistics)
        rewards, _ = self._reward_scaler.clip_and_shift_rewards(
            state.reward_statistics, transform, transitions.rewards, transitions.terminated
        )
        target = transitions.sum_rewards(rewards / transform.scale)
        target += transitions.discount_value(next_value)

        def compute_loss(parameters: CriticParameters) -> tuple[Array, Array]:
            q_values = self.predict_logged_values(parameters, statistics, batch)
            losses = sum(compute_error_loss("squared", value - target) for value in q_values)
            return transitions.compute_mean(losses), q_values[0]

        (loss, q_value), gradient = jax.value_and_grad(compute_loss, has_aux=True)(state.parameters)
        parameters, optimizer_state, *_ = self._optimizer.step(
            state.parameters, gradient, state.optimizer
        )
        tau = get_target_rate(state.updates, options.target_rate, options.target_period)
        metrics = self._optimizer.get_metrics(state.optimizer) | {
            "loss/critics": loss,
            "learner/value": transform.value_offset
            + transform.scale * transitions.compute_mean(q_value),
        }
        return state._replace(
            parameters=parameters,
            target_parameters=optax.incremental_update(parameters, state.target_parameters, tau),
            optimizer=optimizer_state,
            updates=state.updates + 1,
        ), metrics
