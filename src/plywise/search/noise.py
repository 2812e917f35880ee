"""Exploration noise for the root of a search."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import erfinv
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.core.devices import prevent_fusion

PROPOSAL_COUNT = 4
"""Over 95% of proposals are accepted, so all are rejected for fewer than 6 samples in a million."""


def _sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Returns samples from the open interval (0, 1)."""
    # A flat array keeps the generator's kernel small, whatever the last axis.
    uniforms = jax.random.uniform(key, (math.prod(shape),), jnp.float32, minval=2.0**-24)
    return prevent_fusion(uniforms).reshape(shape)


def sample_gumbel(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return prevent_fusion(-jnp.log(-jnp.log(_sample_uniform(key, shape))))


def sample_log_gamma(
    key: PRNGKeyArray, concentration: float, shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """Returns the logarithms of Gamma(`concentration`) samples (Marsaglia and Tsang, 2000).

    Their method samples Gamma(`concentration` + 1), and multiplies by U ** (1 / `concentration`).
    If it rejects every proposal, the median proposal is used. The rejection loop of
    `jax.random.loggamma` would run once per element on a CPU, and make a GPU wait for the host.
    """
    uniforms = _sample_uniform(key, (2 * PROPOSAL_COUNT + 1, math.prod(shape)))
    normals = math.sqrt(2) * erfinv(2 * uniforms[:PROPOSAL_COUNT] - 1)
    log_uniforms = jnp.log(uniforms[PROPOSAL_COUNT:])
    scale = concentration + 2 / 3
    cube_roots = 1 + normals / math.sqrt(9 * scale)
    log_proposals = 3 * jnp.log(cube_roots)
    log_thresholds = normals**2 / 2 + scale * (1 - cube_roots**3 + log_proposals)
    is_accepted = (cube_roots > 0) & (log_uniforms[:-1] < log_thresholds)
    log_sample = jnp.zeros_like(log_uniforms[-1])
    for index in range(PROPOSAL_COUNT):
        log_sample = jnp.where(is_accepted[index], log_proposals[index], log_sample)
    return (math.log(scale) + log_sample + log_uniforms[-1] / concentration).reshape(shape)
