"""MuZero's networks. AlphaZero uses only the representation and prediction networks.

Latent states are [features, batch], as in `networks.mlp`. Outputs are [batch, outputs].
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.mlp import MLP, Linear
from plywise.networks.observation_encoder import EncoderStatistics, ObservationEncoder

Latent = Float[Array, "latent batch"]
PROJECTION_SIZE = 64


class DynamicsConfig(NamedTuple):
    """Configuration of MuZero's dynamics network, reward head and auxiliary networks."""

    action_size: int
    reward_size: int
    has_decoder: bool
    has_projector: bool
    reward_init_scale: float = 0.1


def normalise_rms(x: Latent) -> Latent:
    """Returns `x` with each column scaled to a root mean square of 1."""
    return x * jax.lax.rsqrt((x * x).mean(0, keepdims=True) + 1e-6)


def _standardise_batch(x: Array) -> Array:
    """Standardises `x` over the batch axis, which prevents representation collapse."""
    return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5)


def _apply_projection(mlp: MLP | None, x: Array) -> Array:
    assert mlp
    hidden_layer, output_layer = mlp.layers
    x = jax.nn.relu(_standardise_batch(apply_linear(hidden_layer.weight, x)) + hidden_layer.bias)
    return output_layer(x)


class MuZeroNetwork(eqx.Module):
    """MuZero's encoder, subnetworks and heads. A disabled subnetwork is None."""

    encoder: ObservationEncoder
    representation: MLP
    prediction: MLP
    """Its output layer is the policy head, and `value` shares its hidden layers."""
    dynamics: MLP | None
    """It predicts the latent residual, and `reward` shares its hidden layers."""
    decoder: Linear | None
    projector: MLP | None
    predictor: MLP | None
    reward: Linear | None
    value: Linear

    def __init__(
        self,
        encoder: ObservationEncoder,
        hidden_sizes: tuple[int, ...],
        latent_size: int,
        policy_size: int,
        value_size: int,
        dynamics_config: DynamicsConfig | None,
    ):
        self.encoder, prediction_sizes = encoder, (latent_size, *hidden_sizes)
        self.representation = MLP([encoder.size, *hidden_sizes, latent_size], "relu")
        # The initial predictions are a uniform policy and a value of zero.
        self.prediction = MLP([*prediction_sizes, policy_size], "relu", output_scale=0)
        self.value = Linear(prediction_sizes[-1], value_size, scale=0)
        self.dynamics = self.decoder = self.projector = self.predictor = self.reward = None
        if config := dynamics_config:
            sizes = latent_size + config.action_size, *hidden_sizes
            self.dynamics = MLP([*sizes, latent_size], "relu", output_scale=0.1)
            self.reward = Linear(sizes[-1], config.reward_size, scale=config.reward_init_scale)
            if config.has_decoder:
                self.decoder = Linear(latent_size, encoder.raw_size, scale=0.1)
            if config.has_projector:
                self.projector = MLP([latent_size, PROJECTION_SIZE, PROJECTION_SIZE], "relu")
                self.predictor = MLP(
                    [PROJECTION_SIZE, PROJECTION_SIZE // 2, PROJECTION_SIZE], "relu"
                )

    def apply_representation(self, statistics: EncoderStatistics, observations: Array) -> Latent:
        features = self.encoder.step(statistics, observations, None)
        return normalise_rms(self.representation(features.T))

    def apply_dynamics(
        self, latent: Latent, action: Float[Array, "batch features"]
    ) -> tuple[Latent, Array]:
        """Returns the next latent state and the reward head's output."""
        assert self.dynamics and self.reward
        hidden_features = self.dynamics.apply_hidden_layers(jnp.concatenate([latent, action.T]))
        next_latent = normalise_rms(latent + self.dynamics.layers[-1](hidden_features))
        return next_latent, self.reward(hidden_features).T

    def apply_prediction(self, latent: Latent) -> tuple[Array, Array]:
        """Returns the outputs of the policy head and the value head, each [batch, outputs]."""
        hidden_features = self.prediction.apply_hidden_layers(latent)
        return self.prediction.layers[-1](hidden_features).T, self.value(hidden_features).T

    def compute_cosine_similarity(
        self, unrolled_latent: Latent, target_latent: Latent
    ) -> Float[Array, " batch"]:
        """Returns the similarity in the consistency loss of Ye et al. (2021).

        The gradient flows through `unrolled_latent` only, not through `target_latent`.
        """

        def project_latent(latent: Latent) -> Array:
            return _standardise_batch(_apply_projection(self.projector, latent))

        prediction = _apply_projection(self.predictor, project_latent(unrolled_latent))
        return (
            normalise_rms(prediction)
            * normalise_rms(jax.lax.stop_gradient(project_latent(target_latent)))
        ).mean(0)
