"""Gumbel search (Danihelka et al., 2022), which improves the policy even with few simulations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from plywise.core.options import check_range
from plywise.core.prng import split_key
from plywise.search import reductions, simulation, tree
from plywise.search.noise import sample_gumbel
from plywise.search.tree import NodeStatistics, Scores
from plywise.search.types import Found, Root, StepFunction

VISIT_OFFSET, VALUE_SCALE = 50.0, 0.1
TINY = float(np.finfo(np.float32).tiny)


def make_halving_schedule(candidates: int, simulations: int) -> list[int]:
    """Returns, for each simulation, the visit count that the selected root action must have.

    Selecting the best action with that count implements sequential halving: at the start of each
    phase the worse half stops receiving visits, and never matches the count again.
    """
    phase_count = max(1, math.ceil(math.log2(candidates)))
    visit_counts: list[int] = []
    completed_sweeps, remaining_count = 0, candidates
    while len(visit_counts) < simulations:
        sweep_count = max(1, simulations // (phase_count * remaining_count))
        visit_counts += [
            count
            for count in range(completed_sweeps, completed_sweeps + sweep_count)
            for _ in range(remaining_count)
        ]
        completed_sweeps += sweep_count
        remaining_count = min(candidates, max(2, remaining_count // 2))
    return visit_counts[:simulations]


def _compute_value_bonus(node: NodeStatistics, value_gap: float | None) -> Scores:
    """Returns the paper's sigma(completed Q), shifted so that its maximum is at most 0."""
    is_visited, axis = node.visits > 0, node.action_axis
    weights = jnp.where(is_visited, jnp.maximum(node.prior, TINY), 0.0)
    weights /= jnp.maximum(reductions.compute_sum(weights, axis), TINY)
    visited_mean = reductions.compute_sum(weights * node.q, axis)
    q = jnp.where(
        is_visited,
        node.q,
        (node.raw_value + (node.total_visits - 1) * visited_mean) / node.total_visits,
    )
    min_q, max_q = reductions.compute_min(q, axis), reductions.compute_max(q, axis)
    scale = VALUE_SCALE * (VISIT_OFFSET + reductions.compute_max(node.visits, axis))
    return scale * (q - max_q) / (value_gap or jnp.maximum(max_q - min_q, 1e-8))


def _compute_interior_scores(value_gap: float | None, node: NodeStatistics) -> Scores:
    """Returns the improved policy minus the visit fractions, the score at non-root nodes."""
    # Clipping keeps legal weights positive even if an illegal action's mixed value is highest.
    weights = jnp.maximum(node.prior, TINY) * jnp.exp(
        _compute_value_bonus(node, value_gap).clip(-50)
    )
    weights = jnp.where(node.prior == tree.ILLEGAL_PRIOR, 0.0, weights)
    return (
        weights / jnp.maximum(reductions.compute_sum(weights, node.action_axis), TINY)
        - node.visits / node.total_visits
    )


def _compute_root_scores(
    value_gap: float | None, node: NodeStatistics, noisy_logits: Scores, visit_count: Array
) -> Scores:
    """Scores the actions that have `visit_count` visits, and excludes the others."""
    scores = noisy_logits + _compute_value_bonus(node, value_gap)
    return jnp.where(node.visits == visit_count, scores, -jnp.inf)


def gumbel(
    root: Root,
    step: StepFunction,
    *,
    key: PRNGKeyArray,
    simulations: int,
    candidates: int = 16,
    noise_scale: float | Float[Array, " #batch"] = 1.0,
    value_gap: float | None = None,
) -> Found:
    """Samples `candidates` root actions without replacement, and selects by sequential halving.

    With `noise_scale=0`, the candidates are the actions of highest prior, and the search is
    deterministic. An action whose value is higher by `value_gap` gains about 5 in its logit. If
    `value_gap` is None, it is the gap between the best and worst action of each node, however
    small.
    """
    simulation.check_search_inputs(root, simulations)
    check_range("candidates", candidates, low=1)
    if isinstance(noise_scale, int | float):
        check_range("noise_scale", noise_scale, low=0)
    if value_gap is not None:
        check_range("value_gap", value_gap, above=0)
    noise_key, step_key = split_key(key)

    logits = tree.get_masked_logits(root)
    noise = sample_gumbel(noise_key, logits.shape)
    noisy_logits = logits + jnp.asarray(noise_scale, jnp.float32).reshape(-1, 1) * noise

    max_candidates = min(candidates, logits.shape[1])
    schedules = np.array(
        [make_halving_schedule(n + 1, simulations) for n in range(max_candidates)], np.float32
    )
    legal_count = tree.get_legal_mask(root).sum(-1)
    schedule = jnp.asarray(schedules)[jnp.minimum(legal_count, max_candidates) - 1]

    def score_root(node: NodeStatistics, simulation_index: Array, inputs: PyTree) -> Scores:
        noisy_logits, schedule = inputs
        visit_count = lax.dynamic_slice_in_dim(
            schedule, simulation_index, 1, axis=1, allow_negative_indices=False
        )
        return _compute_root_scores(value_gap, node, noisy_logits, visit_count)

    node = simulation.run_simulations(
        root,
        tree.compute_prior(root),
        step,
        step_key,
        simulations,
        partial(_compute_interior_scores, value_gap),
        simulation.RootRule(score_root, (noisy_logits, schedule)),
    )
    max_visits = reductions.compute_max(node.visits, 1)
    action = tree.select_best_action(
        _compute_root_scores(value_gap, node, noisy_logits, max_visits), node
    )
    policy = jax.nn.softmax(logits + _compute_value_bonus(node, value_gap))
    return Found(action, node.visits.astype(jnp.int32), policy, node.value[:, 0], node.q)
