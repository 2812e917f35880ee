"""Returns, time limits and the holdout split of a dataset's episodes."""

import numpy as np
import pytest
from offline_datasets import make_episodes

from plywise import UsageError
from plywise.training.offline.logged_episodes import LoggedEpisodes


def test_returns_omit_an_incomplete_last_episode():
    episodes = LoggedEpisodes(
        make_episodes(([4, 4, 4], "truncated"), ([2, 4], "terminated"), ([100], "truncated"))
    )
    assert episodes.time_limit == 3
    assert [x.tolist() for x in episodes.initial_states] == [[0, 3], [3, 3]]
    assert episodes.compute_return_metrics(0.5) == {
        "data/mean_return": (12 + 6) / 2,
        "data/discounted_return": (7 + 4) / 2,
    }


def test_episodes_of_varying_length_keep_their_own_horizons():
    episodes = LoggedEpisodes(make_episodes(*(([1] * n, "truncated") for n in (2, 4, 3))))
    assert episodes.initial_states.horizons.tolist() == [2, 4, 3]


def test_no_time_limit_is_inferred_if_the_longest_episode_terminates():
    episodes = LoggedEpisodes(make_episodes(([1] * 4, "terminated"), ([1], "truncated")))
    assert episodes.time_limit is None and episodes.initial_states.horizons.tolist() == [np.inf]


def test_finite_horizons_of_scored_episodes_require_a_time_limit():
    """Without a time limit, the Q-function is trained at only the infinite horizon."""
    episodes = LoggedEpisodes(make_episodes(([1] * 4, "terminated"), *[([1] * 3, "truncated")] * 2))
    assert episodes.time_limit == 4 and episodes.initial_states.horizons.tolist() == [4, 3, 3]


def test_unordered_rows_have_no_logged_return():
    transitions = make_episodes(*[([1], "truncated")] * 4)
    episodes = LoggedEpisodes(transitions._replace(extras=np.array([False, True, False, False])))
    assert episodes.time_limit is None and episodes.compute_return_metrics(0.5) == {}
    assert [x.tolist() for x in episodes.initial_states] == [[1], [np.inf]]


@pytest.mark.parametrize(("fraction", "expected_count"), [(None, 2), (0, 0), (0.01, 1), (0.5, 10)])
def test_holdout_consists_of_complete_episodes(fraction, expected_count):
    episodes = LoggedEpisodes(make_episodes(*[([0] * 3, "terminated")] * 20))
    is_held_out = episodes.select_holdout(fraction).reshape(20, 3)
    assert is_held_out.all(1).sum() == is_held_out.any(1).sum() == expected_count


def test_single_episode_cannot_be_held_out(caplog):
    episodes = LoggedEpisodes(make_episodes(([0] * 3, "terminated")))
    assert not episodes.select_holdout(None).any() and "data has only 1" in caplog.text
    with pytest.raises(UsageError, match="hold out 1 of the 1 episodes"):
        episodes.select_holdout(0.1)
