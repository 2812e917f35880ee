"""MERLIN's memory-based predictor and recurrent actor core, as an observation encoder."""

from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import make_unknown_name_error
from plywise.core.pytree import PackedLayout, select_tree
from plywise.core.spec import Spec
from plywise.networks.external_memory import ExternalMemory
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import (
    EncoderStatistics,
    ObservationEncoder,
    RecurrentCarry,
    RecurrentInputs,
    encode_action_features,
)
from plywise.networks.recurrent import GRU

if TYPE_CHECKING:
    from plywise.agents.on_policy.merlin import MERLIN

ACTION_FIELD = "action"
LOG_VARIANCE_LIMIT = 6.0


class MerlinState(NamedTuple):
    memory: ExternalMemory
    latent: Array
    readout: Array
    predictor: Array
    actor: Array
    has_latent: Array
    """1 once the episode has a latent to write to memory, otherwise 0."""


class MerlinFeatures(NamedTuple):
    """The outputs of one step, which `MerlinEncoder` returns packed into one array."""

    latent: Array
    actor_input: Array
    kl_divergence: Array
    reconstruction_losses: Array
    """One loss per decoder, in the order of `MerlinEncoder.decoders`."""


def compute_posterior_kl(mean_shift: Array, log_ratio: Array, log_prior_variance: Array) -> Array:
    """Returns KL(posterior || prior) for diagonal Gaussians, summed over the last axis.

    The posterior is the prior with `mean_shift` added to its mean and `log_ratio` to its log
    variance.
    """
    terms = mean_shift**2 * jnp.exp(-log_prior_variance) + jnp.exp(log_ratio) - log_ratio - 1
    return 0.5 * terms.sum(-1)


def _bound_log_variance(x: Array) -> Array:
    return LOG_VARIANCE_LIMIT * jnp.tanh(x / LOG_VARIANCE_LIMIT)


class MerlinEncoder(eqx.Module):
    """An observation encoder with an external memory and a stochastic latent.

    In `RecurrentCarry` and `RecurrentInputs`, the latent noise is appended to the previous action.
    """

    observation_encoder: ObservationEncoder
    field_encoders: dict[str, MLP]
    decoders: dict[str, MLP]
    """Sorted by field name."""
    predictor_gru: GRU
    predictor_queries: MLP
    prior: MLP
    posterior: MLP
    actor_gru: GRU
    actor_query: MLP
    feature_layout: PackedLayout = eqx.field(static=True)
    size: int = eqx.field(static=True)
    _state_layout: PackedLayout = eqx.field(static=True)
    _action_codec: ActionCodec = eqx.field(static=True)
    _latent_size: int = eqx.field(static=True)
    _reads_memory: bool = eqx.field(static=True)

    # Equinox evaluates the annotations of `__init__`, and importing MERLIN would be circular.
    def __init__(self, options: "MERLIN", spec: Spec):
        self.observation_encoder = options.encoder_options.build_encoder(
            spec, normalise=options.normalise_observations, memory_size=0, scale_flags=True
        )
        self._action_codec, self._latent_size = spec.actions, options.latent_size
        self._reads_memory, fields = options.memory_reads, self.observation_encoder.fields
        latent_size, state_size, read_head_count = (
            options.latent_size,
            options.memory_size,
            options.read_heads,
        )
        action_size = spec.actions.feature_size
        target_sizes = {x.name: x.input_size for x in fields} | {ACTION_FIELD: action_size}
        for name in options.decoder_weights.keys() - target_sizes.keys():
            raise make_unknown_name_error("field in decoder_weights:", name, target_sizes)
        context_size, hidden_sizes = (
            state_size + read_head_count * latent_size,
            (2 * latent_size,) * 2,
        )
        posterior_input_size = (
            context_size + 2 * latent_size + state_size * len(fields) + action_size
        )
        self.field_encoders = {x.name: MLP([x.feature_size, state_size], "tanh") for x in fields}
        self.decoders = {
            name: MLP([latent_size, state_size, size], "relu")
            for name, size in sorted(target_sizes.items())
        }
        self.predictor_gru = GRU((1 + read_head_count) * latent_size + action_size, state_size)
        self.predictor_queries = MLP([state_size, read_head_count * (latent_size + 1)], "tanh")
        self.prior = MLP([context_size, *hidden_sizes, 2 * latent_size], "tanh", output_scale=0.1)
        self.posterior = MLP([posterior_input_size, *hidden_sizes, 2 * latent_size], "tanh")
        self.actor_gru = GRU(latent_size, state_size)
        self.actor_query = MLP([state_size, latent_size + 1], "tanh")

        def make_template(*shape: int) -> PyTree:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        memory = ExternalMemory(
            make_template(latent_size, options.memory_rows), make_template(options.memory_rows)
        )
        state = MerlinState(
            memory,
            make_template(latent_size),
            make_template(read_head_count * latent_size),
            make_template(state_size),
            make_template(state_size),
            make_template(),
        )
        self._state_layout = PackedLayout(state, batch_ndim=0)
        features = MerlinFeatures(
            make_template(latent_size),
            make_template(2 * latent_size + state_size),
            make_template(),
            make_template(len(target_sizes)),
        )
        self.feature_layout = PackedLayout(features, batch_ndim=0)
        self.size = self.feature_layout.width

    @property
    def input_descriptions(self) -> dict[str, str]:
        return self.observation_encoder.input_descriptions

    def init_statistics(self) -> EncoderStatistics:
        return self.observation_encoder.init_statistics()

    def update_statistics(self, statistics: EncoderStatistics, rows: Array) -> EncoderStatistics:
        return self.observation_encoder.update_statistics(statistics, rows)

    def _read_memory(
        self, memory: ExternalMemory, query_network: MLP, state: Array
    ) -> tuple[Array, ExternalMemory]:
        queries = query_network.apply_to_rows(state).reshape(len(state), -1, self._latent_size + 1)
        readout, attention = memory.read_rows(queries)
        return readout * self._reads_memory, memory.add_usage(attention)

    def _advance_state(
        self,
        previous_state: MerlinState,
        inputs: tuple[Array, Array, Array],
    ) -> tuple[MerlinState, tuple[Array, Array, Array]]:
        """Returns the next state, and the latent, actor input and KL divergence of one step."""
        encoded_observation, action_and_noise, is_first = inputs
        previous_state = select_tree(
            is_first, jax.tree.map(jnp.zeros_like, previous_state), previous_state
        )
        action, noise = jnp.split(action_and_noise, [self._action_codec.feature_size], axis=1)

        def step_gru(gru: GRU, state: Array, *gru_inputs: Array) -> Array:
            return gru(jnp.concatenate(gru_inputs, axis=1)[None], is_first[None], state)[0]

        predictor_state = step_gru(
            self.predictor_gru,
            previous_state.predictor,
            previous_state.latent,
            action,
            previous_state.readout,
        )
        readout, memory = self._read_memory(
            previous_state.memory, self.predictor_queries, predictor_state
        )
        memory = memory.write_row(previous_state.latent, previous_state.has_latent > 0)
        context = jnp.concatenate([predictor_state, readout], axis=1)
        mean, log_variance = jnp.split(self.prior.apply_to_rows(context), 2, axis=1)
        log_variance = _bound_log_variance(log_variance)
        posterior_input = jnp.concatenate(
            [context, mean, log_variance, encoded_observation, action], axis=1
        )
        mean_shift, log_ratio = jnp.split(self.posterior.apply_to_rows(posterior_input), 2, axis=1)
        log_ratio = _bound_log_variance(log_ratio)
        latent = mean + mean_shift + jnp.exp(0.5 * (log_variance + log_ratio)) * noise

        # The policy gradient does not backpropagate into the latent.
        detached_latent = jax.lax.stop_gradient(latent)
        actor_state = step_gru(self.actor_gru, previous_state.actor, detached_latent)
        actor_readout, memory = self._read_memory(memory, self.actor_query, actor_state)
        next_state = MerlinState(
            memory,
            latent,
            readout,
            predictor_state,
            actor_state,
            jnp.ones_like(previous_state.has_latent),
        )
        actor_input = jnp.concatenate([detached_latent, actor_state, actor_readout], axis=1)
        return next_state, (
            latent,
            actor_input,
            compute_posterior_kl(mean_shift, log_ratio, log_variance),
        )

    def _unroll_sequence(
        self,
        statistics: EncoderStatistics,
        observations: Array,
        recurrent_inputs: RecurrentInputs,
    ) -> tuple[Float[Array, "time batch features"], MerlinState]:
        leading_shape = observations.shape[:2]
        fields = self.observation_encoder.encode_by_field(
            statistics, observations.reshape(-1, observations.shape[-1])
        )
        encoded_fields = [
            jnp.tanh(self.field_encoders[name].apply_to_rows(x)) for name, (x, _) in fields.items()
        ]
        inputs = jnp.concatenate(encoded_fields, axis=1).reshape(*leading_shape, -1)
        # An episode's first step has no previous action, but keeps its latent noise.
        actions = jnp.where(
            recurrent_inputs.is_first[..., None],
            0,
            recurrent_inputs.actions[..., : -self._latent_size],
        )
        action_and_noise = recurrent_inputs.actions.at[..., : actions.shape[-1]].set(actions)
        outputs: PyTree
        state, outputs = jax.lax.scan(
            lambda previous_state, x: self._advance_state(previous_state, x),
            self._state_layout.unpack_tree(recurrent_inputs.state),
            (inputs, action_and_noise, recurrent_inputs.is_first),
        )
        latent, actor_input, kl_divergence = outputs
        flat_latents = latent.reshape(-1, latent.shape[-1])
        targets = {name: target for name, (_, target) in fields.items()}
        targets[ACTION_FIELD] = actions.reshape(len(flat_latents), -1)
        squared_errors = [
            (self.decoders[name].apply_to_rows(flat_latents) - targets[name]) ** 2
            for name in self.decoders
        ]
        reconstruction_losses = jnp.stack([x.mean(1) for x in squared_errors], axis=1).reshape(
            *leading_shape, -1
        )
        return self.feature_layout.pack_tree(
            MerlinFeatures(latent, actor_input, kl_divergence, reconstruction_losses)
        ), state

    def __call__(
        self,
        statistics: EncoderStatistics,
        observations: Array,
        recurrent_inputs: RecurrentInputs,
    ) -> Array:
        return self._unroll_sequence(statistics, observations, recurrent_inputs)[0]

    def init_carry(self, num_envs: int) -> RecurrentCarry:
        return RecurrentCarry(
            jnp.zeros((num_envs, self._state_layout.width)),
            jnp.zeros((num_envs, self._action_codec.feature_size + self._latent_size)),
        )

    def step(
        self,
        statistics: EncoderStatistics,
        observations: Array,
        carry: RecurrentCarry,
    ) -> Array:
        """Returns the packed features of one step, concatenated with the packed next state."""
        recurrent_inputs = RecurrentInputs(
            carry.state, carry.action[None], jnp.zeros((1, len(observations)), bool)
        )
        features, state = self._unroll_sequence(statistics, observations[None], recurrent_inputs)
        return jnp.concatenate([features[0], self._state_layout.pack_tree(state)], axis=1)

    def make_next_carry(self, features: Array, action: Array) -> RecurrentCarry:
        action_and_noise = jnp.pad(
            encode_action_features(self._action_codec, action),
            ((0, 0), (0, self._latent_size)),
        )
        return RecurrentCarry(features[:, self.size :], action_and_noise)
