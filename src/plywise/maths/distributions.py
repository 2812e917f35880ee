"""Batched action distributions. Every quantity is summed over the components of an action."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.core.action_codec import ActionCodec
from plywise.core.devices import prevent_fusion
from plywise.core.prng import sample_normal

MASKED_LOGIT = -1e30
"""The logit of an illegal action. It gives probability 0, but is finite, so 0 * logit is 0."""
LOG_STD_BOUNDS = -8.0, 2.0


def convert_normal_to_uniform(normal: Array) -> Array:
    """Maps standard normal samples to uniform samples on (-1, 1).

    Reusing an existing sample avoids the compilation time of another random call.
    """
    return jax.lax.erf(normal / math.sqrt(2))


class MultiCategorical(NamedTuple):
    """Independent categorical components, padded to the size of the largest."""

    log_probabilities: Float[Array, "batch components values"]
    legal_mask: Bool[Array, "batch components values"]

    @classmethod
    def from_logits(
        cls,
        logits: Float[Array, "batch total"],
        mask: Bool[Array, "batch total"],
        sizes: Sequence[int],
    ) -> Self:
        """Returns the distribution for the concatenated `logits` of components of `sizes`.

        `mask` is true for legal values.
        """
        shape = (len(logits), len(sizes), max(sizes, default=1))
        if len(set(sizes)) > 1:
            value_index, size = np.arange(shape[2])[None], np.array(sizes)[:, None]
            column = np.cumsum(size, 0) - size + np.minimum(value_index, size - 1)
            logits, mask = logits[:, column], mask[:, column] & (value_index < size)[None]
        legal_mask = mask.reshape(shape)
        masked_logits = jnp.where(legal_mask, logits.reshape(shape), MASKED_LOGIT)
        # With the batch axis last, a CPU vectorises along it.
        return cls(jax.nn.log_softmax(masked_logits.T, axis=0).T, legal_mask)

    def compute_mode(self) -> Int[Array, "batch components"]:
        return self.log_probabilities.argmax(-1)

    def sample(self, key: PRNGKeyArray) -> Int[Array, "batch components"]:
        # On a CPU, XLA vectorises the generator only along the last axis, and not in a reduction.
        noise = prevent_fusion(jax.random.gumbel(key, (self.legal_mask.size,)))
        return (self.log_probabilities + noise.reshape(self.legal_mask.shape)).argmax(-1)

    def sample_relaxed(
        self, key: PRNGKeyArray, temperature: float, straight_through: bool
    ) -> Float[Array, "batch components values"]:
        """Returns a Gumbel-softmax sample at `temperature` (Jang et al., 2017).

        With `straight_through`, the value is one-hot and the gradient is that of the soft sample.
        """
        scores = self.log_probabilities + jax.random.gumbel(key, self.legal_mask.shape)
        soft_sample = jax.nn.softmax(scores / temperature)
        if not straight_through:
            return soft_sample
        return jax.nn.one_hot(scores.argmax(-1), soft_sample.shape[-1]) + (
            soft_sample - jax.lax.stop_gradient(soft_sample)
        )

    def compute_log_probability(
        self, indices: Int[Array, "batch components"]
    ) -> Float[Array, " batch"]:
        is_selected = indices.T[None] == jnp.arange(self.legal_mask.shape[-1])[:, None, None]
        return jnp.where(is_selected, self.log_probabilities.T, 0).sum((0, 1))

    def compute_entropy(self) -> Float[Array, " batch"]:
        return -(jnp.exp(self.log_probabilities.T) * self.log_probabilities.T).sum((0, 1))

    def compute_max_entropy(self) -> Float[Array, " batch"]:
        """Returns the entropy of the uniform distribution over the legal values."""
        return jnp.log(self.legal_mask.sum(-1, dtype=jnp.float32)).sum(-1)

    def compute_kl_divergence(self, other: Self) -> Float[Array, " batch"]:
        """Returns KL(self || other)."""
        log_p, log_q = self.log_probabilities, other.log_probabilities
        return jnp.where(self.legal_mask, jnp.exp(log_p) * (log_p - log_q), 0).sum((1, 2))


def sample_random_actions(
    codec: ActionCodec, mask: Bool[Array, "batch _"], key: PRNGKeyArray
) -> Array:
    """Returns encoded actions, uniform over the values legal in `mask` and within the bounds."""
    logit_count = sum(codec.sizes)
    uniforms = jax.random.uniform(
        key, (len(mask), logit_count + codec.dimensions), jnp.float32, -1, 1
    )
    uniforms = prevent_fusion(uniforms)
    return codec.join_components(
        MultiCategorical.from_logits(uniforms[:, :logit_count], mask, codec.sizes).compute_mode(),
        uniforms[:, logit_count:],
    )


class Gaussian(NamedTuple):
    """A Gaussian with diagonal covariance."""

    mean: Float[Array, "batch dimensions"]
    log_deviation: Float[Array, "batch dimensions"]
    """The log standard deviation. The field name is also the name of an exported output."""

    @classmethod
    def from_outputs(cls, outputs: Float[Array, "batch 2*dimensions"]) -> Self:
        """Returns the Gaussian for `outputs`: the means, then the raw log standard deviations.

        A sigmoid maps the latter into `LOG_STD_BOUNDS`, such that 0 gives a standard deviation of
        1.
        """
        mean, raw_log_std = jnp.split(outputs, 2, axis=-1)
        low, high = LOG_STD_BOUNDS
        return cls(mean, low + (high - low) * jax.nn.sigmoid(raw_log_std + math.log(-low / high)))

    def transform_noise(self, noise: Array) -> Float[Array, "batch dimensions"]:
        """Returns mean + std * `noise`, which is a sample if `noise` is standard normal."""
        return self.mean + jnp.exp(self.log_deviation) * noise

    def sample(self, key: PRNGKeyArray) -> Float[Array, "batch dimensions"]:
        """Returns a reparameterised sample, through which gradients flow."""
        return self.transform_noise(sample_normal(key, self.mean.shape))

    def compute_log_probability(
        self, x: Float[Array, "batch dimensions"]
    ) -> Float[Array, " batch"]:
        z_score = (x - self.mean) * jnp.exp(-self.log_deviation)
        return -(0.5 * z_score**2 + self.log_deviation + 0.5 * math.log(2 * math.pi)).sum(-1)

    def compute_entropy(self) -> Float[Array, " batch"]:
        return (self.log_deviation + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def compute_kl_divergence(self, other: Self) -> Float[Array, " batch"]:
        log_ratio = self.log_deviation - other.log_deviation
        shift = (self.mean - other.mean) * jnp.exp(-other.log_deviation)
        return (0.5 * (jnp.exp(2 * log_ratio) + shift**2 - 1) - log_ratio).sum(-1)

    def sample_squashed(self, key: PRNGKeyArray) -> tuple[Array, Float[Array, " batch"]]:
        """Returns the tanh of a reparameterised sample, and its log-density.

        The entropy has no closed form. The negative log-density is an estimate of it, and its
        gradient is an estimate of the entropy's gradient.
        """
        noise = sample_normal(key, self.mean.shape)
        x = self.transform_noise(noise)
        # log(1 - tanh(x) ** 2), in a form that stays finite where tanh rounds to 1.
        log_jacobian = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
        terms = 0.5 * noise**2 + self.log_deviation + 0.5 * math.log(2 * math.pi) + log_jacobian
        return jnp.tanh(x), -terms.sum(-1)
