"""Selection of the best policy, and confirmation that `until` is reached."""

import numpy as np
import pytest

from plywise.evaluation.results import Evaluation
from plywise.evaluation.significance import compute_lower_bound, is_mean_at_least_baseline
from plywise.training.policy_selection import Candidate, confirm_score, select_policy

BATCH_SIZE = 20


def make_evaluation(returns, length=10):
    return Evaluation(list(map(float, returns)), [length] * len(returns), 0, 0)


def test_standard_error_and_confidence_bounds_match_hand_computed_values():
    # The sample variance of 1, 2, 6 is 7, and the 97.5% quantile of t(2) is 4.3027.
    assert make_evaluation([1, 2, 6]).standard_error == pytest.approx((7 / 3) ** 0.5)
    assert make_evaluation([1]).standard_error is None
    assert compute_lower_bound([1, 2, 6], 0.975) == pytest.approx(3 - 4.3027 * 1.5275, abs=1e-3)
    assert compute_lower_bound([0.1] * 7, 0.975) == 0.1
    assert is_mean_at_least_baseline([5, 5], [5, 5], 0.995)
    assert not is_mean_at_least_baseline([9, 1], [4, 4], 0.995) and not is_mean_at_least_baseline(
        [9], [4, 4], 0.995
    )


def simulate_selection(true_returns, seed, *, policy_noise):
    """Returns the index of the selected policy. Returns vary far more by episode than by policy."""
    incumbent = None
    for index in range(len(true_returns)):

        def evaluate_batch(policy_index, batch_index, index=index):
            episode_offsets = np.random.default_rng([seed, index, batch_index]).normal(
                0, 300, BATCH_SIZE
            )
            noise_generator = np.random.default_rng([seed, index, batch_index, policy_index + 1])
            returns = (
                true_returns[policy_index]
                + episode_offsets
                + noise_generator.normal(0, policy_noise, BATCH_SIZE)
            )
            return make_evaluation(returns)

        latest_candidate = Candidate(index, {}, evaluate_batch(index, 0).returns)
        is_final = index == len(true_returns) - 1
        incumbent, best_candidate = select_policy(
            incumbent, latest_candidate, evaluate_batch, is_final=is_final
        )
    return best_candidate.weights


@pytest.mark.parametrize(
    ("true_returns", "policy_noise", "expected"),
    [
        (np.linspace(-844, -802, 10), 30, {9}),
        ([0] * 10, 100, {9}),
        ([0, 50, 100, 100, 20, 20], 30, {2, 3}),
        (np.linspace(0, -90, 10), 30, {0, 1, 2}),
    ],
    ids=["improves", "stays equal", "collapses", "declines slowly"],
)
def test_later_policy_is_selected_unless_an_earlier_one_is_significantly_better(
    true_returns, policy_noise, expected
):
    selected_indices = [
        simulate_selection(true_returns, seed, policy_noise=policy_noise) for seed in range(40)
    ]
    assert sum(index in expected for index in selected_indices) >= 38


@pytest.mark.parametrize(
    ("success_rates", "batch_size", "min_success_rate"),
    [(np.linspace(0.75, 0.35, 40), 20, 0.6), ([0.9] + [0] * 20, 1, 0.8)],
)
def test_policy_with_a_lower_success_rate_is_not_selected(
    success_rates, batch_size, min_success_rate
):
    def select_success_rate(generator):
        def evaluate_batch(rate, batch_index):
            return make_evaluation(generator.random(batch_size) < rate)

        incumbent = None
        for index, rate in enumerate(success_rates, 1):
            latest_candidate, is_final = (
                Candidate(rate, {}, evaluate_batch(rate, 0).returns),
                index == len(success_rates),
            )
            incumbent, best_candidate = select_policy(
                incumbent, latest_candidate, evaluate_batch, is_final=is_final
            )
        return best_candidate.weights

    assert (
        np.mean([select_success_rate(np.random.default_rng(n)) for n in range(30)])
        > min_success_rate
    )


def test_recorded_score_alone_does_not_retain_the_incumbent():
    incumbent, latest_candidate = (
        Candidate("old", {}, [1000.0, 1000.0]),
        Candidate("new", {}, [5.0, 6.0]),
    )
    selection = select_policy(
        incumbent, latest_candidate, lambda *_: make_evaluation([0, 1]), is_final=False
    )
    assert selection.best is selection.incumbent is latest_candidate


def sample_bernoulli(probability):
    return lambda generator: generator.random(BATCH_SIZE) < probability


def sample_rare_failures(probability):
    def sample_returns(generator):
        failure_mask = generator.random(BATCH_SIZE) < probability
        return np.where(failure_mask, -200, generator.normal(7.9, 2.6, BATCH_SIZE))

    return sample_returns


@pytest.mark.parametrize(
    ("sample_returns", "until", "lowest_return", "min_count", "max_count"),
    [
        (sample_bernoulli(0.64), 0.7, 0, 0, 1),
        (sample_bernoulli(0.744), 0.7, 0, 26, 40),
        (sample_rare_failures(0.01), 7, -200, 0, 1),
        (sample_rare_failures(0), 7, -200, 38, 40),
        (sample_bernoulli(1), 1, 0, 40, 40),
        (sample_bernoulli(0.9), 1, 0, 0, 0),
        (sample_bernoulli(0.97), 0.99, 0, 0, 0),
    ],
)
@pytest.mark.slow
def test_until_is_confirmed_only_if_the_expected_return_reaches_it(
    sample_returns, until, lowest_return, min_count, max_count
):
    def is_confirmed(generator):
        evaluate_batch = lambda _: make_evaluation(sample_returns(generator), length=50)  # noqa: E731
        return confirm_score(evaluate_batch, until, lowest_return, 1).is_confirmed

    assert (
        min_count
        <= sum(is_confirmed(np.random.default_rng(seed)) for seed in range(40))
        <= max_count
    )
