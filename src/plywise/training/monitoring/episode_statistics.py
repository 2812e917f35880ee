"""Accumulates the episode summaries of iterations into logged metrics.

Iterations are added sequentially, so that sums do not depend on how they were batched.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.pytree import Arrays
from plywise.storage import schema
from plywise.storage.metrics_file import MetricsRow
from plywise.training.monitoring.episode_summary import (
    EPISODE_COUNT,
    FIRST_AGENT,
    LENGTH,
    RETURN,
    EpisodeProgress,
    EpisodeSummary,
)


def add_sequentially(total: NDArray, terms: NDArray) -> NDArray:
    """Returns `total` plus the rows of `terms`, added in order for reproducible rounding."""
    return np.concatenate([total[None], terms]).cumsum(0)[-1]


def _compute_episode_metrics(group: str, totals: NDArray) -> dict[str, float]:
    episode_count = totals[EPISODE_COUNT]
    means = {"mean_return": totals[RETURN], "mean_length": totals[LENGTH]} if episode_count else {}
    return {f"{group}/games": int(episode_count)} | {
        f"{group}/{name}": total / episode_count for name, total in means.items()
    }


class EpisodeTracker:
    """Accumulates episode totals, which are vectors of (episode count, return sum, length sum).

    Checkpoints store the attributes in `schema.EPISODE_ARRAYS`.
    """

    def __init__(
        self,
        num_envs: int,
        replay_size: int,
        info_keys: Sequence[str] = (),
        envs_per_worker: Sequence[int] = (),
    ):
        """`envs_per_worker` has the number of environment instances of each cluster worker."""
        self._replay_size, self._info_keys = replay_size, info_keys
        self._worker_indices = np.repeat(
            np.arange(len(envs_per_worker)), np.array(envs_per_worker, int)
        )
        self.by_worker = np.zeros((len(envs_per_worker), 3))
        self.running_return = np.zeros(num_envs)
        self.running_length = np.zeros(num_envs, np.int64)
        self.first_player = np.zeros(num_envs, np.int32)
        self.cumulative, self.unreported, self.in_replay = np.zeros((3, 3))
        """The totals of all episodes, of those since `pop_metrics`, and of those in replay."""
        self.replay_records: deque[NDArray] = deque()
        """Records of the episodes in the replay buffer: (transition count at the end, *totals)."""
        self.by_version: list[NDArray] = []
        """The unreported totals per policy version: (version, *totals)."""
        self.info = np.zeros((2, 2, len(info_keys)))
        """Indexed by [all steps or final steps, sum or count, info key]."""

    def get_progress(self, agent_returns: NDArray | None = None) -> EpisodeProgress[NDArray]:
        """Returns the episodes in progress, with any per-agent `agent_returns`, [envs, agents]."""
        columns = [np.zeros_like(self.running_return), self.running_return, self.running_length]
        columns += [] if agent_returns is None else [agent_returns]
        return EpisodeProgress(np.column_stack(columns), self.first_player)

    def add_iterations(
        self,
        progress: EpisodeProgress[NDArray],
        summary: EpisodeSummary[NDArray],
        transition_counts: NDArray,
        versions: NDArray,
    ) -> None:
        """Accumulates `summary`, after which the episodes in progress are `progress`.

        `transition_counts[i]` is the total number of transitions at the end of iteration i, and
        `versions[i]` is the policy version that collected it.
        """
        self.running_return = progress.totals[:, RETURN].astype(np.float64)
        self.running_length = progress.totals[:, LENGTH].astype(np.int64)
        self.first_player = np.array(progress.first_player)
        worker_totals = summary.totals[..., :FIRST_AGENT].astype(np.float64)
        totals = worker_totals.sum(1)
        for index in totals[:, EPISODE_COUNT].nonzero()[0]:
            self._add_totals(totals[index], transition_counts[index], versions[index])
        self._evict_old_records(transition_counts[-1])
        if len(self.by_worker):
            self.by_worker = add_sequentially(self.by_worker, worker_totals)
        if summary.info is not None:
            self.info = add_sequentially(self.info, summary.info)

    def end_episodes(
        self, done_mask: NDArray[np.bool_], transition_count: int, version: int
    ) -> None:
        """Ends the episodes in progress in `done_mask`, [envs], and adds them to the totals."""
        returns, lengths = self.running_return[done_mask], self.running_length[done_mask]
        self._add_totals(
            np.array([len(returns), returns.sum(), lengths.sum()]), transition_count, version
        )
        if len(self.by_worker):
            totals = np.column_stack([np.ones(len(returns)), returns, lengths])
            np.add.at(self.by_worker, self._worker_indices[done_mask], totals)
        self.running_return[done_mask] = self.running_length[done_mask] = 0

    def _add_totals(self, totals: NDArray, transition_count: int, version: int) -> None:
        for accumulator in (self.cumulative, self.unreported):
            accumulator += totals
        if self._replay_size:
            self._evict_old_records(transition_count)
            self.in_replay += totals
            self.replay_records.append(np.array([transition_count, *totals]))
        if not self.by_version or self.by_version[-1][0] != version:
            self.by_version.append(np.array([version, 0.0, 0.0, 0.0]))
        self.by_version[-1][1:] += totals

    def _evict_old_records(self, transition_count: int) -> None:
        """Removes the episodes that the replay buffer has overwritten by `transition_count`."""
        while (
            self.replay_records
            and self.replay_records[0][0] <= transition_count - self._replay_size
        ):
            self.in_replay -= self.replay_records.popleft()[1:]

    def pop_metrics(self, behaviour_version: int | None) -> MetricsRow:
        """Returns the episode metrics since the last call, and resets their accumulators.

        `behaviour_version` is still collecting, so it is deferred: each version is reported once.
        """
        versions = [
            {
                "version": int(version),
                "games": int(episode_count),
                "mean_return": total / episode_count,
            }
            for version, episode_count, total, _ in self.by_version
            if version != behaviour_version
        ]
        del self.by_version[: len(versions)]
        metrics: MetricsRow = _compute_episode_metrics("train", self.unreported)
        if self._replay_size:
            metrics |= _compute_episode_metrics("replay", self.in_replay) | {
                "replay/total_games": int(self.cumulative[EPISODE_COUNT])
            }
        for group, (sums, counts) in zip(("info", "final_info"), self.info, strict=True):
            entries = zip(self._info_keys, sums, counts, strict=True)
            metrics |= {f"{group}/{key}": total / count for key, total, count in entries if count}
        if len(self.by_worker):
            metrics["workers"] = [
                {
                    "worker": worker,
                    "games": int(episode_count),
                    "mean_return": total / episode_count,
                }
                for worker, (episode_count, total, _) in enumerate(self.by_worker)
                if episode_count
            ]
        self.unreported[:] = self.info[:] = self.by_worker[:] = 0
        return metrics | {"network_versions": versions}

    def get_state_dict(self) -> Arrays:
        return {
            f"{schema.EPISODES}/{name}": np.array(getattr(self, name))
            for name in schema.EPISODE_ARRAYS
        }

    def load_state_dict(self, arrays: Arrays) -> None:
        for name in schema.EPISODE_ARRAYS:
            array, current_value = arrays[f"{schema.EPISODES}/{name}"].copy(), getattr(self, name)
            # Per-worker totals are discarded if the number of workers has changed.
            if name == "by_worker" and len(array) != len(current_value):
                continue
            setattr(
                self,
                name,
                array if isinstance(current_value, np.ndarray) else type(current_value)(array),
            )
