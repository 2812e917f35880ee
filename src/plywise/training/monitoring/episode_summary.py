"""Reduces the steps of each iteration to a few totals, in NumPy on the host or in traced JAX.

An iteration's totals depend only on its own steps and on the episodes in progress before it, so
their rounding does not depend on how many iterations are summarised together.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.core.types import NumpyOrJaxArray

EPISODE_COUNT, RETURN, LENGTH, FIRST_AGENT = range(4)
"""The columns of a totals vector. From `FIRST_AGENT` on, it has the return of each agent."""
REWARD_TOLERANCE = 1e-4
"""A reward sum or difference below this fraction of a step's largest reward counts as zero."""


class StepOutcomes[Values: NumpyOrJaxArray](NamedTuple):
    """The fields of a trajectory that episode statistics need, each [time, envs, ...]."""

    player: Values
    reward: Values
    done: Values
    info: Values | None = None
    agent_rewards: Values | None = None

    @classmethod
    def from_trajectory(cls, trajectory: Transition) -> Self:
        done = trajectory.terminated | trajectory.truncated
        return cls(trajectory.player, trajectory.reward, done, trajectory.info, trajectory.shares)


class EpisodeProgress[Values: NumpyOrJaxArray](NamedTuple):
    """The episode in progress in each environment instance."""

    totals: Values
    """[envs, columns]. The episode count is 0."""
    first_player: Values


class EpisodeSummary[Values: NumpyOrJaxArray](NamedTuple):
    """The statistics of some iterations. Its size does not depend on the number of steps."""

    totals: Values
    """The totals of the episodes that ended, [iterations, workers or 1, columns]."""
    info: Values | None
    """[iterations, all steps or final steps, sum or count, info keys]."""
    reward_flags: Values | None
    """Whether a nonzero reward, a nonzero reward sum and unequal team rewards occurred among
    simultaneous-move agents, [iterations, 3]."""


def summarise_iterations[Values: NumpyOrJaxArray](
    spec: Spec,
    progress: EpisodeProgress[Values],
    outcomes: StepOutcomes[Values],
    iteration_count: int = 1,
    envs_per_worker: Sequence[int] = (),
) -> tuple[EpisodeProgress[Values], EpisodeSummary[Values]]:
    """Returns the progress after `outcomes`, and the summary of its `iteration_count` iterations.

    Sums have the dtype of `progress.totals`. A game's return is that of its first player.
    """
    xp, dtype = outcomes.done.__array_namespace__(), progress.totals.dtype
    first_player, reward = progress.first_player, outcomes.reward
    if spec.players > 1:
        first_players = _find_first_players(progress, outcomes)
        reward = xp.where(outcomes.player == first_players, reward, -reward)
        first_player = xp.where(outcomes.done[-1], 0, first_players[-1]).astype(np.int32)
    terms = xp.stack([outcomes.done, reward, xp.ones_like(reward)], axis=-1)
    if outcomes.agent_rewards is not None:
        terms = xp.concatenate([terms, outcomes.agent_rewards], axis=-1)

    def split_iterations(values: NumpyOrJaxArray) -> Values:
        return cast(Values, values.reshape(iteration_count, -1, *values.shape[1:]))

    # Every step up to an instance's last episode end belongs to a finished episode, so the totals
    # need no loop over time.
    terms, done = split_iterations(terms.astype(dtype)), split_iterations(outcomes.done)[..., None]
    step_numbers = np.arange(1, done.shape[1] + 1, dtype=np.int32).reshape(1, -1, 1, 1)
    last_end = xp.where(done, step_numbers, 0).max(1)
    finished_mask, has_ended = step_numbers <= last_end[:, None], last_end > 0
    finished_sums = xp.where(finished_mask, terms, 0).sum(1)
    unfinished_sums = xp.where(finished_mask, 0, terms).sum(1)
    running_totals = [progress.totals]
    for index in range(iteration_count):
        continued_totals = xp.where(has_ended[index], 0, running_totals[-1])
        running_totals.append(continued_totals + unfinished_sums[index])
    env_totals = xp.where(has_ended, xp.stack(running_totals[:-1]) + finished_sums, 0)
    boundaries = [0, *itertools.accumulate(envs_per_worker or [len(first_player)])]
    totals = [env_totals[:, start:stop].sum(1) for start, stop in itertools.pairwise(boundaries)]

    info = reward_flags = None
    if outcomes.info is not None:
        info = _sum_info(split_iterations(outcomes.info.astype(dtype)), cast(Values, done))
    if outcomes.agent_rewards is not None:
        reward_flags = _compute_reward_flags(spec, split_iterations(outcomes.agent_rewards))
    summary = EpisodeSummary(xp.stack(totals, axis=1), info, reward_flags)
    return EpisodeProgress(running_totals[-1], first_player), summary


def _find_first_players[Values: NumpyOrJaxArray](
    progress: EpisodeProgress[Values], outcomes: StepOutcomes[Values]
) -> Values:
    """Returns the player who moved first in the episode of each step, [time, envs]."""
    xp, player = outcomes.done.__array_namespace__(), outcomes.player
    is_running = progress.totals[:, LENGTH] > 0
    player = xp.concatenate(
        [xp.where(is_running, progress.first_player, player[0])[None], player[1:]]
    )
    is_first = xp.concatenate([xp.zeros_like(outcomes.done[:1]), outcomes.done[:-1]])
    start_indices = xp.where(is_first, np.arange(len(player), dtype=np.int32)[:, None], 0)
    return xp.take_along_axis(player, xp.maximum.accumulate(start_indices, axis=0), axis=0)


def _sum_info[Values: NumpyOrJaxArray](info: Values, done: Values) -> Values:
    """Returns `EpisodeSummary.info` for `info`, [iterations, time, envs, keys]."""
    xp = info.__array_namespace__()
    finite_mask = xp.isfinite(info)
    terms = xp.stack([xp.where(finite_mask, info, 0), finite_mask], axis=-2)
    return xp.stack([terms, xp.where(done[..., None], terms, 0)], axis=-3).sum(1).sum(1)


def _compute_reward_flags[Values: NumpyOrJaxArray](spec: Spec, agent_rewards: Values) -> Values:
    """Returns `EpisodeSummary.reward_flags` for rewards [iterations, time, envs, agents]."""
    xp, teams = agent_rewards.__array_namespace__(), spec.multi_agent_codec.teams.values()
    max_magnitude = xp.abs(agent_rewards).max(-1)
    team_means = xp.stack([agent_rewards[..., np.array(team)].mean(-1) for team in teams])
    statistics = max_magnitude, xp.abs(agent_rewards.sum(-1)), xp.ptp(team_means, axis=0)
    flags = [(statistic > REWARD_TOLERANCE * max_magnitude).any((1, 2)) for statistic in statistics]
    return xp.stack(flags, axis=-1)
