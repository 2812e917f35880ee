"""The policy state, learner state and per-step extras of the on-policy agents."""

from typing import NamedTuple

import optax
from jaxtyping import Array, Float

from plywise.agents.components.action_scale import ActionScaleState
from plywise.agents.components.temperature import TemperatureState
from plywise.agents.on_policy.networks import ActorCriticParameters, ValueScale
from plywise.maths.running_statistics import RewardStatistics
from plywise.networks.observation_encoder import EncoderStatistics, RecurrentCarry


class OnPolicyActorState(NamedTuple):
    networks: tuple[ActorCriticParameters, ...]
    """Flat parameters of each network: one actor-critic, or an actor and then a critic."""
    statistics: EncoderStatistics
    scale: ValueScale
    action_scale: ActionScaleState | None
    critic_statistics: EncoderStatistics | None = None
    """The observation statistics of a privileged critic. Other critics use `statistics`."""

    def get_statistics(self, network_index: int) -> EncoderStatistics:
        return (self.critic_statistics if network_index else None) or self.statistics


class OnPolicyLearnerState(NamedTuple):
    optimizer: optax.OptState
    temperature: TemperatureState | None
    reward_statistics: RewardStatistics
    actor_optimizer: optax.OptState | None = None
    """The optimiser state of a separate actor network. `optimizer` belongs to the last network."""


class PolicyExtras(NamedTuple):
    continuous_actions: Float[Array, "*batch dimensions"]
    """The Gaussian samples, before clipping or squashing."""
    log_probability: Float[Array, " *batch"]
    value: Float[Array, " *batch"] | None
    """In reward units, minus the value offset. None if `learn` computes it, for a whole rollout."""
    carries: tuple[RecurrentCarry | None, ...]
    next_critic_carry: RecurrentCarry | None
    """The critic's carry after the step, for bootstrapping from the next observation."""
