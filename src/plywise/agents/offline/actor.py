"""The actor network of the offline agents, for discrete, continuous and mixed actions."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from plywise.agents.offline.options import OfflineOptions
from plywise.agents.on_policy.networks import ActionDistribution
from plywise.core.action_codec import ActionCodec
from plywise.maths.distributions import Gaussian, MultiCategorical
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import declare_parameter

INITIAL_LOG_STD, MIN_LOG_STD = -1.0, -4.0
"""Without a floor, the likelihood of deterministic actions would grow without bound."""


class OfflineActorNetwork(eqx.Module):
    """Outputs the logits of each discrete component, and then the continuous means before tanh."""

    encoder: ObservationEncoder
    actor: MLP
    log_std: Float[Array, "1 dimensions"] | None
    """Independent of the observation, or None for a deterministic policy."""
    discrete_sizes: tuple[int, ...] = eqx.field(static=True)
    is_squashed: bool = eqx.field(static=True)
    """Whether tanh bounds the mean. It does if all continuous dimensions have finite bounds."""

    def __init__(
        self,
        options: OfflineOptions,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        *,
        is_stochastic: bool,
    ):
        sizes = [encoder.size, *options.hidden_sizes, codec.feature_size]
        self.encoder, self.actor = encoder, MLP(sizes, options.activation, output_scale=0.1)
        log_std = declare_parameter((1, codec.dimensions), mean=INITIAL_LOG_STD)
        self.log_std = log_std if is_stochastic else None
        self.discrete_sizes, self.is_squashed = codec.sizes, bool(codec.is_bounded.all())

    def __call__(
        self, features: Float[Array, "batch features"], mask: Bool[Array, "batch values"]
    ) -> ActionDistribution:
        """Returns the distribution of encoded actions. The Gaussian's mean is already squashed."""
        outputs = self.actor.apply_to_rows(features)
        logits, mean = jnp.split(outputs, [sum(self.discrete_sizes)], axis=-1)
        log_std = -jnp.inf if self.log_std is None else jnp.maximum(self.log_std, MIN_LOG_STD)
        return ActionDistribution(
            MultiCategorical.from_logits(logits, mask, self.discrete_sizes),
            Gaussian(
                jnp.tanh(mean) if self.is_squashed else mean, jnp.broadcast_to(log_std, mean.shape)
            ),
        )
