"""Elo ratings, checked against hand-computed values."""

import numpy as np
import pytest

from plywise.evaluation.elo import estimate_elo_rating


def test_elo_matches_hand_computation():
    # With one added draw, a score of 29.5 in 39 games becomes 30 in 40, which is odds of 3:1.
    assert estimate_elo_rating([100], [29.5 / 39], 39) == pytest.approx(100 + 400 * np.log10(3))
    assert estimate_elo_rating([-50, 250], [0.9, 0.1], 10) == pytest.approx(100)
