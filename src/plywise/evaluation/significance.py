"""Student's t-tests on the returns of evaluation episodes."""

import math
import statistics
from collections.abc import Sequence


def compute_standard_error(returns: Sequence[float]) -> float | None:
    """Returns the standard error of the mean of `returns`, or None for a single episode."""
    return statistics.stdev(returns) / math.sqrt(len(returns)) if len(returns) > 1 else None


def _get_t_quantile(sample_count: int, confidence: float) -> float:
    # Imported lazily: it takes 0.1 s, and a run with one evaluation does not need it.
    from scipy.special import stdtrit

    return float(stdtrit(sample_count - 1, confidence))


def compute_margin(returns: Sequence[float], confidence: float) -> float:
    """Returns the distance from the mean of `returns` to its one-sided confidence bound."""
    standard_error = compute_standard_error(returns)
    return (
        math.inf
        if standard_error is None
        else standard_error * _get_t_quantile(len(returns), confidence)
    )


def compute_lower_bound(returns: Sequence[float], confidence: float) -> float:
    """Returns the one-sided lower confidence bound of the expected return."""
    # Unlike `fmean`, `mean` is exact, so the bound of constant returns equals that constant.
    return statistics.mean(returns) - compute_margin(returns, confidence)


def is_mean_at_least_baseline(
    returns: Sequence[float], baseline_returns: Sequence[float], confidence: float
) -> bool:
    """Tests at `confidence` that `returns` has at least the expectation of `baseline_returns`.

    The two samples must come from independent episodes.
    """
    if min(len(returns), len(baseline_returns)) < 2:
        return False
    margin = math.hypot(
        compute_margin(returns, confidence), compute_margin(baseline_returns, confidence)
    )
    return statistics.mean(returns) - statistics.mean(baseline_returns) >= margin
