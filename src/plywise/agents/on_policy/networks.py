"""Actor and critic networks of the on-policy agents."""

import abc
import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.flat_parameters import FlatParameters
from plywise.core.spec import Spec
from plywise.maths.distributions import Gaussian, MultiCategorical
from plywise.maths.running_statistics import get_adaptive_rate, mix_moments
from plywise.networks.ensemble import Ensemble, rescale_ensemble
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import ParameterLayout, declare_parameter

AVERAGING_WINDOW = 8


class ValueScale(NamedTuple):
    """PopArt statistics: the critic predicts (return - mean) / std (van Hasselt et al., 2016)."""

    rollouts: Float[Array, ""]
    """Number of rollouts merged into `mean` and `variance`."""
    mean: Float[Array, ""]
    variance: Float[Array, ""]

    @property
    def std(self) -> Float[Array, ""]:
        # If the returns are nearly constant, their magnitude sets the scale.
        std = jnp.maximum(jnp.sqrt(self.variance), 0.01 * jnp.abs(self.mean))
        return jnp.where(std > 0, std, 1.0)

    def update_moments(self, mean: Array, variance: Array) -> Self:
        """Adds a rollout whose value targets have this `mean` and `variance`."""
        rate = get_adaptive_rate(self.rollouts, AVERAGING_WINDOW)
        moments = mix_moments((self.mean, self.variance), (mean, variance), rate)
        return type(self)(self.rollouts + 1, *moments)


class ActionDistribution(NamedTuple):
    """Joint distribution of discrete and continuous actions. Either part may be empty."""

    categorical: MultiCategorical
    gaussian: Gaussian
    """Before tanh squashing, whose Jacobian has no parameters and cancels in probability ratios."""

    def compute_log_probability(
        self, discrete_actions: Array, continuous_actions: Array
    ) -> Float[Array, " batch"]:
        return self.categorical.compute_log_probability(
            discrete_actions
        ) + self.gaussian.compute_log_probability(continuous_actions)

    def compute_entropy(self, squashed: bool, key: PRNGKeyArray) -> Float[Array, " batch"]:
        continuous_entropy = (
            -self.gaussian.sample_squashed(key)[1] if squashed else self.gaussian.compute_entropy()
        )
        return self.categorical.compute_entropy() + continuous_entropy

    def compute_kl_divergence(self, other: Self) -> Float[Array, " batch"]:
        discrete_kl = self.categorical.compute_kl_divergence(other.categorical)
        return discrete_kl + self.gaussian.compute_kl_divergence(other.gaussian)


class AbstractActorCritic(eqx.Module):
    """An observation encoder and a policy's log standard deviation. Subclasses add the heads."""

    log_std: Float[Array, "1 dimensions"]
    encoder: ObservationEncoder
    discrete_sizes: tuple[int, ...] = eqx.field(static=True)

    @abc.abstractmethod
    def __init__(self, options: OnPolicyOptions, spec: Spec, *, has_actor: bool, has_critic: bool):
        """Declares `log_std`."""
        shape, self.discrete_sizes = (1, spec.actions.dimensions * has_actor), spec.actions.sizes
        self.log_std = declare_parameter(shape, mean=math.log(options.initial_deviation))

    @abc.abstractmethod
    def apply_heads(self, features: Array) -> tuple[Array, Float[Array, " batch"]]:
        """Returns the actor's outputs and the normalised value."""

    @abc.abstractmethod
    def get_critic_ensemble(self) -> Ensemble:
        """Returns the ensemble whose last member is the critic."""

    def get_actor(self) -> Self:
        """Returns a network with the same action distribution, whose value is meaningless."""
        return self

    def get_critic(self) -> Self:
        """Returns a network with the same value, whose action distribution is meaningless."""
        return self

    def predict_policy_value(
        self,
        features: Float[Array, "batch features"],
        mask: Bool[Array, "batch values"] | None = None,
    ) -> tuple[Any, Float[Array, " batch"]]:
        """Returns the action distribution (None without `mask`) and the normalised value."""
        outputs, value = self.apply_heads(features)
        if mask is None:
            return None, value
        logits, mean = jnp.split(outputs, [sum(self.discrete_sizes)], axis=-1)
        gaussian = Gaussian(mean, jnp.broadcast_to(self.log_std, mean.shape))
        return ActionDistribution(
            MultiCategorical.from_logits(logits, mask, self.discrete_sizes), gaussian
        ), value

    def compute_auxiliary_losses(self, features: Array) -> dict[str, Float[Array, " batch"]]:
        """Returns the encoder's auxiliary losses by metric name. The default encoder has none."""
        return {}


class ActorCriticNetwork(AbstractActorCritic):
    heads: Ensemble
    """The actor, the critic, or both in that order. One ensemble needs half as many kernels."""

    def __init__(self, options: OnPolicyOptions, spec: Spec, *, has_actor: bool, has_critic: bool):
        super().__init__(options, spec, has_actor=has_actor, has_critic=has_critic)
        self.encoder = options.make_encoder(spec, is_privileged=not has_actor)
        # In an ensemble with the actor, the critic has the same output size and uses output 0.
        output_size = sum(spec.actions.sizes) + spec.actions.dimensions if has_actor else 1
        sizes = [self.encoder.size, *options.hidden_sizes, output_size]
        # Outputs start at zero, because nonzero initial values would dominate very small rewards.
        self.heads = Ensemble(sizes, has_actor + has_critic, options.activation, output_scale=0.0)

    def apply_heads(self, features: Array) -> tuple[Array, Float[Array, " batch"]]:
        outputs = self.heads(features)
        return outputs[0], outputs[-1, :, 0]

    def get_critic_ensemble(self) -> Ensemble:
        return self.heads

    def get_actor(self) -> Self:
        return eqx.tree_at(lambda x: x.heads, self, self.heads.get_member(0))

    def get_critic(self) -> Self:
        critic = self.heads.get_member(self.heads.member_count - 1)
        return eqx.tree_at(lambda x: x.heads, self, critic)


type ActorCriticParameters = FlatParameters[AbstractActorCritic]


def rescale_critic(
    layout: ParameterLayout[AbstractActorCritic],
    parameters: ActorCriticParameters,
    old_scale: ValueScale,
    new_scale: ValueScale,
    is_reset: Array | bool = False,
    value_shift: Array | float = 0.0,
) -> ActorCriticParameters:
    """Returns parameters that predict under `new_scale` the values under `old_scale`.

    `value_shift` is added to those values. If `is_reset`, they predict `new_scale.mean` instead.
    """
    member_count = layout.module.get_critic_ensemble().member_count
    is_critic = jax.nn.one_hot(member_count - 1, member_count, dtype=bool)
    factors = jnp.where(is_critic, jnp.where(is_reset, 0.0, old_scale.std / new_scale.std), 1.0)
    shifts = jnp.where(
        is_critic & ~jnp.asarray(is_reset),
        (old_scale.mean - new_scale.mean + value_shift) / new_scale.std,
        0.0,
    )
    return rescale_ensemble(layout, parameters, lambda x: x.get_critic_ensemble(), factors, shifts)
