"""The PUCT search of MuZero (Schrittwieser et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.core.options import check_range
from plywise.core.prng import split_key
from plywise.search import reductions, simulation, tree
from plywise.search.noise import sample_gumbel, sample_log_gamma
from plywise.search.tree import NodeStatistics, Scores
from plywise.search.types import Found, Root, StepFunction

EXPLORATION_INIT, EXPLORATION_BASE = 1.25, 19652.0


def _compute_puct_scores(node: NodeStatistics) -> Scores:
    """Returns the min-max normalised Q-values plus the prior-weighted exploration bonus."""
    is_visited = node.visits > 0
    completed_q = jnp.where(is_visited, node.q, node.value)
    min_q = reductions.compute_min(jnp.minimum(completed_q, node.value), node.action_axis)
    max_q = reductions.compute_max(jnp.maximum(completed_q, node.value), node.action_axis)
    scaled_q = jnp.where(is_visited, (node.q - min_q) / jnp.maximum(max_q - min_q, 1e-8), 0.0)
    exploration_weight = EXPLORATION_INIT + jnp.log(
        (node.total_visits + EXPLORATION_BASE + 1) / EXPLORATION_BASE
    )
    return scaled_q + jnp.sqrt(node.total_visits) * exploration_weight * node.prior / (
        node.visits + 1
    )


def puct(
    root: Root,
    step: StepFunction,
    *,
    key: PRNGKeyArray,
    simulations: int,
    noise_fraction: float = 0.25,
    noise_concentration: float = 0.3,
    temperature: float | Float[Array, " #batch"] = 1.0,
) -> Found:
    """Searches with upper confidence bounds. The policy is the distribution of root visits.

    `noise_fraction` of the root's prior is Dirichlet noise over the legal actions. The action is
    sampled in proportion to `visits ** (1 / temperature)`. With `temperature=0` it is the most
    visited action, with ties broken by Q-value.
    """
    simulation.check_search_inputs(root, simulations)
    check_range("noise_fraction", noise_fraction, low=0, high=1)
    check_range("noise_concentration", noise_concentration, above=0)
    if isinstance(temperature, int | float):
        check_range("temperature", temperature, low=0)
    noise_key, step_key, action_key = split_key(key, 3)

    prior = tree.compute_prior(root)
    if noise_fraction:
        legal_mask = tree.get_legal_mask(root)
        log_gamma_samples = sample_log_gamma(noise_key, noise_concentration, prior.shape)
        noise = jax.nn.softmax(log_gamma_samples, where=legal_mask)
        prior = jnp.where(legal_mask, (1 - noise_fraction) * prior + noise_fraction * noise, prior)

    node = simulation.run_simulations(
        root,
        prior,
        step,
        step_key,
        simulations,
        _compute_puct_scores,
    )

    # The Gumbel-max trick: the argmax with noise of this scale is a sample at `temperature`.
    scale = jnp.asarray(temperature, jnp.float32).reshape(-1, 1)
    scores = jnp.log(node.visits) + scale * sample_gumbel(action_key, prior.shape)
    action = tree.select_best_action(
        jnp.where(scores == reductions.compute_max(scores, 1), node.q, -jnp.inf), node
    )
    visits = node.visits.astype(jnp.int32)
    return Found(action, visits, node.visits / simulations, node.value[:, 0], node.q)
