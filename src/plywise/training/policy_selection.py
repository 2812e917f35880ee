"""Selects the best policy of a run, and confirms that it has reached `until`.

Selection tracks an incumbent, which only a significantly better policy replaces. The best policy is
the most recently evaluated one, unless the incumbent is significantly better on the same episodes.
A slow decline therefore accumulates relative to the incumbent until it is significant.
"""

import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import PyTree

from plywise.core.pytree import Arrays, flatten_to_arrays, unflatten_from_arrays
from plywise.evaluation.results import Evaluation
from plywise.evaluation.significance import (
    compute_lower_bound,
    compute_margin,
    is_mean_at_least_baseline,
)
from plywise.storage import schema

SELECTION_CONFIDENCE = 0.995
"""The confidence level required to select the incumbent instead of a later policy."""
REPLACEMENT_CONFIDENCE = 0.9
"""The confidence level required for a later policy to replace the incumbent."""
MIN_TIE_EPISODES = 20
"""The minimum number of episodes for equal mean returns to count as a tie."""
FINAL_BATCHES, MIN_FINAL_EPISODES = 5, 10
"""The maximum batch count and the minimum episode count of a run's final comparison."""

EARLY_ERROR_RATE, FINAL_ERROR_RATE = 0.005, 0.025
"""Type I error rates of the first attempt to confirm `until`: within its budget, and at its end."""
FUTILITY_CONFIDENCE = 0.9
"""Confirmation stops early if the expected return is below `until` at this confidence level."""
MIN_BATCHES, MAX_BATCHES, MAX_STEPS = 5, 100, 100_000
"""The confirmation budget: at least `MIN_BATCHES`, then until either maximum is reached."""
EXACT_EPISODES = 100
"""This many returns exactly equal to `until` confirm it, which a confidence bound cannot do."""


class Candidate(NamedTuple):
    """An evaluated policy."""

    weights: PyTree
    metadata: dict[str, object]
    """The policy file's `steps`, `version` and `masked` entries."""
    returns: list[float]
    """The episode returns of the most recent evaluation."""


EvaluateBatch = Callable[[PyTree, int], Evaluation]
"""Evaluates the given weights on a batch of episodes. Equal indices give equal episodes."""


class Selection(NamedTuple):
    incumbent: Candidate | None = None
    best: Candidate | None = None
    """The policy that is saved as the run's best."""


def serialise_selection(selection: Selection) -> tuple[Arrays, dict[str, object]]:
    """Returns the arrays and metadata that store `selection` in a checkpoint."""
    arrays: Arrays = {}
    metadata: dict[str, object] = {}
    for role, candidate in zip(schema.SELECTION_ROLES, selection, strict=True):
        if candidate:
            arrays |= flatten_to_arrays(f"{schema.SELECTION}/{role}", candidate.weights)
            metadata[role] = {"metadata": candidate.metadata, "returns": candidate.returns}
    return arrays, metadata


def deserialise_selection(arrays: Arrays, metadata: dict[str, Any], template: PyTree) -> Selection:
    """Inverts `serialise_selection`. `template` has the structure and shapes of the weights."""
    return Selection(
        **{
            role: Candidate(
                unflatten_from_arrays(f"{schema.SELECTION}/{role}", arrays, template), **fields
            )
            for role, fields in metadata.items()
        }
    )


def select_policy(
    incumbent: Candidate | None,
    latest_candidate: Candidate,
    evaluate_batch: EvaluateBatch,
    *,
    is_final: bool,
) -> Selection:
    """Compares `latest_candidate`, whose `returns` are those of batch 0, with the `incumbent`.

    The incumbent is selected only after it has been evaluated again. Its recorded returns serve
    only to skip that evaluation when `latest_candidate` is at least as good, at
    `SELECTION_CONFIDENCE`.
    """
    if incumbent is None:
        return Selection(latest_candidate, latest_candidate)
    batch_size = len(latest_candidate.returns)
    if is_mean_at_least_baseline(latest_candidate.returns, incumbent.returns, SELECTION_CONFIDENCE):
        is_tie = statistics.mean(latest_candidate.returns) == statistics.mean(incumbent.returns)
        return Selection(
            incumbent if is_tie and batch_size < MIN_TIE_EPISODES else latest_candidate,
            latest_candidate,
        )
    min_episodes = MIN_FINAL_EPISODES if is_final else 2
    max_episodes = FINAL_BATCHES * max(batch_size, 4) if is_final else 2
    incumbent = incumbent._replace(returns=evaluate_batch(incumbent.weights, 0).returns)
    for batch_index in itertools.count(1):
        return_differences = [
            latest_return - incumbent_return
            for latest_return, incumbent_return in zip(
                latest_candidate.returns, incumbent.returns, strict=True
            )
        ]
        if len(return_differences) >= min_episodes:
            mean_difference = statistics.mean(return_differences)
            if mean_difference > compute_margin(return_differences, REPLACEMENT_CONFIDENCE):
                return Selection(latest_candidate, latest_candidate)
            if -mean_difference > compute_margin(return_differences, SELECTION_CONFIDENCE):
                return Selection(incumbent, incumbent)
            if mean_difference >= 0 or len(return_differences) >= max_episodes:
                break
        incumbent, latest_candidate = (
            candidate._replace(
                returns=candidate.returns + evaluate_batch(candidate.weights, batch_index).returns
            )
            for candidate in (incumbent, latest_candidate)
        )
    return Selection(incumbent, latest_candidate)


class Confirmation(NamedTuple):
    is_confirmed: bool
    returns: list[float]


def confirm_score(
    evaluate_batch: Callable[[int], Evaluation],
    until: float,
    lowest_return: float,
    attempt_count: int,
) -> Confirmation:
    """Tests sequentially, on new batches of episodes, if the expected return reaches `until`.

    A rare failure can be absent from a sample and its variance, and still dominate the mean. So
    the test ends early only if the sample would pass with one more episode of `lowest_return`,
    the run's minimum. The error rates are divided by `attempt_count`, which counts from 1.
    """
    early_confidence, final_confidence = (
        1 - rate / attempt_count for rate in (EARLY_ERROR_RATE, FINAL_ERROR_RATE)
    )
    returns: list[float] = []
    step_count = 0
    for batch_count in itertools.count(1):
        result = evaluate_batch(batch_count - 1)
        returns += result.returns
        step_count += sum(result.lengths)
        if statistics.mean(returns) + compute_margin(returns, FUTILITY_CONFIDENCE) < until:
            return Confirmation(False, returns)
        returns_with_failure = [*returns, min(lowest_return, *returns)]
        if batch_count > 1 and compute_lower_bound(returns_with_failure, early_confidence) >= until:
            return Confirmation(True, returns)
        is_exact = len(returns) >= EXACT_EPISODES and min(returns) == max(returns) == until
        is_exhausted = batch_count >= MAX_BATCHES or step_count >= MAX_STEPS
        if is_exact or (is_exhausted and batch_count >= MIN_BATCHES):
            break
    return Confirmation(compute_lower_bound(returns, final_confidence) >= until, returns)
