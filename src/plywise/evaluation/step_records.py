"""The per-step records of a batch of evaluation episodes, and their reduction to results."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.core.types import NumpyOrJaxArray


class StepRecord[Values: NumpyOrJaxArray](NamedTuple):
    """One step of a batch of episodes. Rewards are 0 for an episode that has already ended."""

    active_mask: Values
    reward: Values
    """The reward of the evaluated policy."""
    agent_rewards: Values | None
    move: Values | None
    """The action index, in a turn-based game."""
    info: Values | None
    """The values of the environment's `info_keys`."""

    @classmethod
    def from_step(
        cls,
        spec: Spec,
        active_mask: Values,
        policy_players: Values,
        actions: Values,
        time_step: TimeStep,
    ) -> Self:
        """Returns the record of the NumPy or JAX `actions` that led to `time_step`."""
        xp = active_mask.__array_namespace__()
        reward = xp.take_along_axis(time_step.rewards, policy_players[:, None], axis=1)[:, 0]
        return cls(
            active_mask,
            xp.where(active_mask, reward, 0),
            xp.where(active_mask[:, None], time_step.shares, 0) if spec.agents else None,
            actions if spec.players > 1 else None,
            time_step.info,
        )


class BatchResult(NamedTuple):
    """The results of a batch of episodes, each with the leading axis [batch]."""

    returns: NDArray
    lengths: NDArray
    truncated: NDArray[np.bool_]
    """Whether `max_steps` ended the episode."""
    game_hashes: NDArray
    """The hash of the player order and the moves, in a turn-based game."""
    agent_returns: NDArray
    final_info: NDArray
    """[batch, keys]: the info values of each episode's last step, NaN where missing."""


def summarise_records(
    records: StepRecord[NDArray], episode_indices: NDArray, truncated: NDArray[np.bool_]
) -> BatchResult:
    """Returns the results of the episodes `episode_indices` from their `records`, [time, batch]."""

    def sum_steps(values: NDArray) -> NDArray:
        # Unlike that of `sum`, the rounding of `cumsum` does not depend on the batch size.
        return values.cumsum(0, dtype=np.float64)[-1]

    lengths, game_hashes = records.active_mask.sum(0), episode_indices % 2
    if records.move is not None:
        games = zip(game_hashes.tolist(), records.move.T.tolist(), lengths, strict=True)
        game_hashes = np.array([hash((order, *moves[:length])) for order, moves, length in games])
    agent_returns = (
        np.zeros((len(lengths), 0))
        if records.agent_rewards is None
        else sum_steps(records.agent_rewards)
    )
    final_info = (
        np.zeros((len(lengths), 0))
        if records.info is None
        else records.info[lengths - 1, np.arange(len(lengths))]
    )
    returns = sum_steps(records.reward)
    return BatchResult(returns, lengths, truncated, game_hashes, agent_returns, final_info)
