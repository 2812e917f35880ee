"""Layer normalisation, batch normalisation and batch renormalisation."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from plywise.networks.parameter_layout import declare_parameter

AVERAGING_RATE, EPSILON = 0.01, 1e-3
MAX_RATIO, MAX_SHIFT = 3.0, 5.0
"""The limits (r_max, d_max) of renormalisation's correction towards the running statistics."""
LAYER_NORM_EPSILON = 1e-5


def get_averaging_rate(batch_count: Array) -> Array:
    """Returns the weight of the next batch in running statistics of `batch_count` batches.

    They start as a cumulative average, so that their initial values are discarded immediately.
    """
    return jnp.maximum(AVERAGING_RATE, 1 / (batch_count + 1))


class LayerNorm(eqx.Module):
    """`scale * (x - mean) / std + bias`, over the features of each sample (Ba et al., 2016)."""

    scale: Float[Array, "*members features 1"]
    bias: Float[Array, "*members features 1"]

    def __init__(self, size: int, member_shape: tuple[int, ...] = ()):
        self.scale = declare_parameter((*member_shape, size, 1), mean=1.0)
        self.bias = declare_parameter((*member_shape, size, 1))

    def __call__(self, x: Float[Array, "*members features batch"]) -> Array:
        inverse_std = lax.rsqrt(x.var(-2, keepdims=True) + LAYER_NORM_EPSILON)
        return (x - x.mean(-2, keepdims=True)) * inverse_std * self.scale + self.bias


class BatchNormState(NamedTuple):
    batches: Float[Array, ""]
    """The number of training batches so far."""
    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]

    @classmethod
    def init(cls, channels: int) -> Self:
        return cls(jnp.float32(0), jnp.zeros(channels), jnp.ones(channels))


class BatchNorm(eqx.Module):
    """Batch normalisation (Ioffe and Szegedy, 2015), or renormalisation (Ioffe, 2017).

    It has no learned shift: the layer that contains it adds its own bias afterwards.
    """

    scale_offset: Float[Array, " channels"]
    """The learned scale minus 1, so that L2 regularisation decays the scale towards 1."""
    renormalise: bool = eqx.field(static=True)

    def __init__(self, channels: int, *, renormalise: bool = False):
        self.scale_offset, self.renormalise = declare_parameter((channels,)), renormalise

    def __call__(
        self, x: Float[Array, "*batch channels"], state: BatchNormState, *, training: bool
    ) -> tuple[Array, BatchNormState]:
        """Returns `x` normalised and scaled, and the updated `state`.

        If `training` is false, only the running statistics are used, and `state` is unchanged.
        """
        rows, running_std = x.reshape(-1, x.shape[-1]), jnp.sqrt(state.variance + EPSILON)
        scale = jnp.broadcast_to(1 + self.scale_offset, x.shape)
        if not training:
            return ((rows - state.mean[None]) / running_std[None]).reshape(x.shape) * scale, state
        mean, variance = rows.mean(0), rows.var(0)
        std = jnp.sqrt(variance + EPSILON)
        rows = (rows - mean[None]) / std[None]
        if self.renormalise:
            ratio = (std / running_std).clip(1 / MAX_RATIO, MAX_RATIO)
            shift = ((mean - state.mean) / running_std).clip(-MAX_SHIFT, MAX_SHIFT)
            rows = rows * lax.stop_gradient(ratio)[None] + lax.stop_gradient(shift)[None]
        rate = get_averaging_rate(state.batches)
        new_moments = (
            running_moment + rate * (batch_moment - running_moment)
            for running_moment, batch_moment in zip(state[1:], (mean, variance), strict=True)
        )
        return rows.reshape(x.shape) * scale, BatchNormState(state.batches + 1, *new_moments)
