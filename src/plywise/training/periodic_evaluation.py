"""Evaluation during training: metrics, selection of the best policy, and the `until` test."""

import enum
import functools
import logging
import statistics
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from plywise.config.run_config import RunConfig
from plywise.core.prng import Stream, derive_seed
from plywise.evaluation.results import Evaluation
from plywise.evaluation.significance import compute_lower_bound
from plywise.storage.metrics_file import MetricsRow
from plywise.training.builder import TrainingComponents
from plywise.training.monitoring.agent_returns import make_agent_metrics
from plywise.training.policy_selection import (
    SELECTION_CONFIDENCE,
    Selection,
    confirm_score,
    select_policy,
)
from plywise.training.run_state import RunState
from plywise.training.signals import StopRequest

SAMPLING_GAP = 0.2
"""The gain of sampled over greedy actions that causes a warning, relative to the larger return."""

logger = logging.getLogger("plywise")


class EvaluationPurpose(enum.IntEnum):
    """Selects an independent stream of evaluation episodes."""

    SELECTION = 0
    CONFIRMATION = 1
    SCORE = 2


class EvaluationOutcome(NamedTuple):
    metrics: MetricsRow
    result: Evaluation
    selection: Selection | None = None
    """None if the agents are competitive, and so have no score."""
    is_confirmed: bool = False


class TrainingEvaluator:
    """Evaluates a run without modifying its state, so an interrupted evaluation can be repeated."""

    def __init__(
        self,
        config: RunConfig,
        components: TrainingComponents,
        state: RunState,
        stop_request: StopRequest,
    ):
        self._options, self._components, self._state, self._stop_request = (
            config.run_options,
            components,
            state,
            stop_request,
        )
        self._can_sample = (
            components.spec.players == 1
            and config.algorithm.requirements.simulator_access == "none"
        )

    def _get_episode_source(self, purpose: EvaluationPurpose, batch_index: int) -> tuple[int, str]:
        """Returns the seed of a batch of episodes, and their description for errors."""
        steps = self._state.counters.steps
        suffix = (purpose, batch_index) if purpose or batch_index else ()
        seed = derive_seed(self._options.seed, Stream.EVALUATIONS, steps, *suffix)
        return seed, f"in the evaluation at step {steps}"

    def _evaluate_batch(
        self,
        purpose: EvaluationPurpose,
        weights: PyTree,
        batch_index: int,
        *,
        deterministic: bool = True,
    ) -> Evaluation:
        components = self._components
        assert components.evaluator and components.env_factory
        components.policy.weights, components.evaluator.deterministic = (
            jax.device_put(weights),
            deterministic,
        )
        components.evaluator.sync_worker_count(components.env_factory)
        episode_source = self._get_episode_source(purpose, batch_index)
        return components.evaluator(
            components.policy, *episode_source, self._stop_request.raise_if_requested
        )

    def evaluate_policy(self, *, is_last: bool) -> EvaluationOutcome:
        """Evaluates the current policy, tests `until`, and selects the best policy.

        `is_last` marks the final evaluation of the run, which compares policies on more episodes.
        """
        state, until = self._state, self._options.until
        weights = state.policy
        result = self._evaluate_batch(EvaluationPurpose.SELECTION, weights, 0)
        metrics = self._compute_metrics(result)
        if state.is_competitive:
            return EvaluationOutcome(metrics, result)
        metrics["eval/mean_return"] = result.mean
        latest_candidate, incumbent = (
            state.make_candidate(result.returns),
            state.selection.incumbent,
        )
        if until is not None and result.mean >= until:
            evaluate_confirmation_batch = functools.partial(
                self._evaluate_batch, EvaluationPurpose.CONFIRMATION, weights
            )
            lowest_return = state.get_lowest_return(result.returns)
            attempt_count = state.counters.confirmation_attempts + 1
            is_confirmed, returns = confirm_score(
                evaluate_confirmation_batch, until, lowest_return, attempt_count
            )
            metrics["eval/confirmation_return"] = statistics.fmean(returns)
            metrics["eval/confirmation_episodes"] = len(returns)
            if is_confirmed:
                selection = Selection(latest_candidate, latest_candidate._replace(returns=returns))
                return EvaluationOutcome(metrics, result, selection, is_confirmed=True)
        evaluate_batch = functools.partial(self._evaluate_batch, EvaluationPurpose.SELECTION)
        selection = select_policy(incumbent, latest_candidate, evaluate_batch, is_final=is_last)
        if is_last:
            metrics |= self._compare_with_sampling(result)
            if incumbent:
                selection = self._score_best_policy(selection)
        return EvaluationOutcome(metrics, result, selection)

    def finalise_selection(self) -> Selection:
        """Runs the final comparison after a callback has stopped the run, and scores the result."""
        incumbent, best_candidate = selection = self._state.selection
        if incumbent and best_candidate and incumbent.metadata != best_candidate.metadata:
            evaluate_batch = functools.partial(self._evaluate_batch, EvaluationPurpose.SELECTION)
            best_candidate = best_candidate._replace(
                returns=evaluate_batch(best_candidate.weights, 0).returns
            )
            selection = select_policy(incumbent, best_candidate, evaluate_batch, is_final=True)
        return self._score_best_policy(selection)

    def _score_best_policy(self, selection: Selection) -> Selection:
        """Re-evaluates `selection.best` on held-out episodes, which avoids selection bias."""
        if (best_candidate := selection.best) is None:
            return selection
        returns = self._evaluate_batch(EvaluationPurpose.SCORE, best_candidate.weights, 0).returns
        return selection._replace(best=best_candidate._replace(returns=returns))

    def _compute_metrics(self, result: Evaluation) -> MetricsRow:
        components = self._components
        metrics: MetricsRow = {}
        if components.elo_evaluator:
            episode_source = self._get_episode_source(EvaluationPurpose.SELECTION, 0)
            metrics |= components.elo_evaluator(
                components.policy,
                self._state.opponent_pool,
                *episode_source,
                self._stop_request.raise_if_requested,
            )
        metrics["eval/mean_length"] = statistics.fmean(result.lengths)
        metrics |= {f"eval/final_info/{key}": x for key, x in (result.final_info or {}).items()}
        if result.agent_returns:
            mean_returns = [np.mean(returns) for returns in result.agent_returns.values()]
            metrics |= make_agent_metrics("eval", components.spec.multi_agent_codec, mean_returns)
        for name, counts in (result.seats or {}).items():
            metrics |= {
                f"eval/{name}_{outcome}": count for outcome, count in counts._asdict().items()
            }
        return metrics

    def _compare_with_sampling(self, greedy_result: Evaluation) -> MetricsRow:
        """Warns if the latest policy scores significantly higher with sampled than greedy actions.

        The extra evaluation runs only if the training return exceeds `greedy_result.mean` by
        more than the relative `SAMPLING_GAP`.
        """
        training_return = self._state.get_training_return()
        if not self._can_sample or training_return is None:
            return {}
        if not _exceeds_sampling_gap(training_return, greedy_result.mean):
            return {}
        weights = self._state.policy
        sampled_result = self._evaluate_batch(
            EvaluationPurpose.SELECTION, weights, 0, deterministic=False
        )
        return_differences = np.subtract(sampled_result.returns, greedy_result.returns).tolist()
        is_significant = compute_lower_bound(return_differences, SELECTION_CONFIDENCE) > 0
        if is_significant and _exceeds_sampling_gap(sampled_result.mean, greedy_result.mean):
            logger.warning(
                "the latest policy scores %.4g when it samples its actions, but %.4g when it acts "
                "greedily, as it does by default; pass deterministic=False (--no-deterministic) to "
                "act, evaluate, export and serve",
                sampled_result.mean,
                greedy_result.mean,
            )
        return {"eval/sampled_return": sampled_result.mean}


def _exceeds_sampling_gap(score: float, baseline: float) -> bool:
    return score - baseline > SAMPLING_GAP * max(abs(score), abs(baseline))
