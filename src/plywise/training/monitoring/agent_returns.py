"""Tracks per-agent training returns, and detects whether the agents are competitive."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.multi_agent_codec import MultiAgentCodec
from plywise.core.pytree import Arrays
from plywise.storage import schema
from plywise.training.monitoring.episode_statistics import add_sequentially
from plywise.training.monitoring.episode_summary import (
    EPISODE_COUNT,
    FIRST_AGENT,
    EpisodeProgress,
    EpisodeSummary,
)


def make_agent_metrics(
    group: str, codec: MultiAgentCodec, mean_returns: Sequence[float | np.floating] | NDArray
) -> dict[str, float]:
    """Returns per-agent and per-team metrics under `group`, from `mean_returns`, [agents]."""
    agent_metrics = {
        f"{group}/agent/{name}": float(x) for name, x in zip(codec.names, mean_returns, strict=True)
    }
    teams = codec.teams.items()
    return agent_metrics | {
        f"{group}/team/{name}": float(sum(mean_returns[index] for index in agent_indices))
        for name, agent_indices in teams
    }


class AgentReturnTracker:
    """Accumulates per-agent returns. Checkpoints store `schema.AGENT_RETURN_ARRAYS`."""

    def __init__(self, codec: MultiAgentCodec, num_envs: int):
        self._codec, agent_count = codec, len(codec.names)
        self.running = np.zeros((num_envs, agent_count))
        """The returns of the episodes in progress, [envs, agents]."""
        self.totals, self.episode_count = np.zeros(agent_count), np.zeros(())
        """The return sums and the count of the episodes that ended since `pop_metrics`."""
        self.reward_flags = np.zeros(3, bool)
        """Whether a nonzero reward, a nonzero reward sum and unequal team rewards have occurred."""

    @property
    def is_competitive(self) -> bool:
        """Whether team rewards have differed, or all nonzero rewards have been zero-sum."""
        has_reward, has_nonzero_sum, has_team_difference = self.reward_flags
        return bool(has_team_difference or (has_reward and not has_nonzero_sum))

    def add_iterations(
        self, progress: EpisodeProgress[NDArray], summary: EpisodeSummary[NDArray]
    ) -> None:
        """Accumulates `summary`, after which the episodes in progress are `progress`."""
        assert summary.reward_flags is not None
        self.running = progress.totals[:, FIRST_AGENT:].astype(np.float64)
        self.reward_flags |= summary.reward_flags.any(0)
        totals = summary.totals.sum(1)
        self.totals = add_sequentially(self.totals, totals[:, FIRST_AGENT:])
        self.episode_count = add_sequentially(self.episode_count, totals[:, EPISODE_COUNT])

    def end_episodes(self, done_mask: NDArray[np.bool_]) -> None:
        self.totals, self.episode_count = (
            add_sequentially(self.totals, self.running[done_mask]),
            self.episode_count + done_mask.sum(),
        )
        self.running[done_mask] = 0

    def pop_metrics(self) -> dict[str, float]:
        """Returns the mean returns of the episodes since the last call, and resets the totals."""
        metrics = (
            make_agent_metrics("train", self._codec, self.totals / self.episode_count)
            if self.episode_count
            else {}
        )
        self.totals, self.episode_count = np.zeros_like(self.totals), np.zeros(())
        return metrics

    def get_state_dict(self) -> Arrays:
        return {
            f"{schema.AGENT_RETURNS}/{name}": np.array(getattr(self, name))
            for name in schema.AGENT_RETURN_ARRAYS
        }

    def load_state_dict(self, arrays: Arrays) -> None:
        for name in self.get_state_dict():
            setattr(self, name.rpartition("/")[2], arrays[name].copy())
