"""The episodes of a dataset: their time limit, their returns, and the holdout split."""

import logging
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import OptionError
from plywise.core.timestep import Transition
from plywise.datasets.episodes import find_episode_offsets

DEFAULT_HOLDOUT_FRACTION = 0.1

logger = logging.getLogger("plywise")


class InitialStates(NamedTuple):
    """The first transitions of the episodes over which returns are averaged."""

    indices: NDArray[np.intp]
    horizons: NDArray[np.float32]
    """The step at which each episode was truncated, or would have been. It may be infinite."""


class LoggedEpisodes:
    """A gap in the data also ends an episode, and each of unordered rows counts as one episode."""

    def __init__(self, transitions: Transition[NDArray]):
        offsets = find_episode_offsets(transitions)
        self._first_indices, self._lengths = offsets[:-1], np.diff(offsets)
        self._rewards = transitions.reward.copy()
        has_start = transitions.extras[self._first_indices]
        is_truncated = transitions.truncated[offsets[1:] - 1]
        self._is_ordered = 2 * np.count_nonzero(~has_start) <= len(self._rewards)
        is_longest = self._lengths == self._lengths.max()

        # An incomplete episode, such as the last, would bias the mean return.
        is_complete = has_start & (is_longest | ~is_truncated)
        is_mostly_complete = 2 * self._lengths[is_complete].sum() >= self._lengths[has_start].sum()
        self._is_scored = is_complete if self._is_ordered and is_mostly_complete else has_start
        has_time_limit = self._is_ordered and (is_truncated & (is_longest | self._is_scored)).any()
        self.time_limit = int(self._lengths.max()) if has_time_limit else None
        """The length of the longest episode, if that or a scored one was truncated."""
        horizons = np.where(
            is_truncated & self._is_ordered, self._lengths, self.time_limit or np.inf
        )
        self.initial_states = InitialStates(
            self._first_indices[self._is_scored], horizons[self._is_scored].astype(np.float32)
        )

    def compute_return_metrics(self, discount: float) -> dict[str, float]:
        """Returns the mean returns from `initial_states`, or nothing if those are unknown."""
        if not (self._is_ordered and self._is_scored.any()):
            return {}
        weights = np.arange(len(self._rewards), dtype=np.float64)
        weights -= np.repeat(self._first_indices, self._lengths)
        np.power(discount, weights, out=weights)
        weights *= self._rewards
        return {
            name: float(
                np.add.reduceat(x, self._first_indices, dtype=float)[self._is_scored].mean()
            )
            for name, x in (
                ("data/mean_return", self._rewards),
                ("data/discounted_return", weights),
            )
        }

    def select_holdout(self, fraction: float | None) -> NDArray[np.bool_]:
        """Returns a mask of the transitions of about `fraction` of the episodes.

        The selection is independent of the run's seed, so held-out losses are comparable between
        runs. None means `DEFAULT_HOLDOUT_FRACTION`, or no episode if that rounds to 0.
        """
        episode_count = len(self._lengths)
        if fraction is None:
            if not (holdout_count := round(DEFAULT_HOLDOUT_FRACTION * episode_count)):
                logger.warning(
                    "no episode is held out, because data has only %d; set holdout_fraction to "
                    "override this",
                    episode_count,
                )
        else:
            holdout_count = max(1, round(fraction * episode_count)) if fraction else 0
        if holdout_count >= episode_count:
            raise OptionError(
                "holdout_fraction",
                f"holdout_fraction={fraction} would hold out {holdout_count} of the "
                f"{episode_count} episodes in data, which leaves none to train on; lower it",
            )
        # The stream of `RandomState` is frozen; that of `Generator` may change between releases.
        ranks = np.random.RandomState(0).permutation(episode_count)
        return np.repeat(ranks < holdout_count, self._lengths)
