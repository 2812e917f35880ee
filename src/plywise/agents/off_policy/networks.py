"""Actor and critic networks of the off-policy agents. Each has its own observation encoder."""

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.networks.ensemble import Ensemble
from plywise.networks.mlp import MLP
from plywise.networks.observation_encoder import ObservationEncoder


class ActorNetwork(eqx.Module):
    encoder: ObservationEncoder
    actor: MLP

    def __call__(self, features: Float[Array, "batch features"], key: PRNGKeyArray) -> Array:
        """Returns the input of the action head, [batch, outputs], for the encoder's `features`."""
        return self.actor.apply_to_rows(features)


class CriticNetwork(eqx.Module):
    encoder: ObservationEncoder
    critic: Ensemble
    """Maps the encoder's features and a continuous action to each member's Q-values."""
