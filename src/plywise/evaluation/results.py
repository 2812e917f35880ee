"""The options and the result of an evaluation."""

import dataclasses
import statistics
from typing import NamedTuple

from plywise.core.options import Options, option
from plywise.core.types import JsonObject
from plywise.evaluation.significance import compute_standard_error


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    episodes: int = option(
        20, "number of evaluation episodes; a board game alternates the player order", low=1
    )
    seed: int = option(0, "random seed from which the episode seeds are derived", low=0)
    num_envs: int = option(32, "number of episodes that run in parallel", low=1)
    max_steps: int | None = option(
        None,
        "step limit at which episodes are truncated; if unset, the environment's limit, or "
        "else 10,000",
        low=1,
    )
    deterministic: bool = option(
        True, "selects greedy actions; --no-deterministic samples them, as in training"
    )
    workers: int = option(
        0, "number of worker processes that step the environment instances", low=0
    )
    step_timeout: float | None = option(
        None, "timeout in seconds of an environment's step or reset", above=0, high=1e6
    )
    opening_moves: int = option(0, "number of random moves at the start of each board game", low=0)
    plan: bool = option(
        False, "searches in the simulator at each step (alphazero, pi-iw and pi-hiw)"
    )
    simulations: int | None = option(
        None, "simulations per search; if unset, the value that the policy was trained with", low=1
    )
    rollouts: int = option(
        1000, "random rollouts per move of the opponent named rollouts (UCT)", low=1
    )
    drop_observations: float = option(
        0.0, "probability that an observation is withheld from the policy", low=0, high=1
    )
    team: str | None = option(
        None, "team or agent that the policy controls; the opponent controls the others"
    )
    log_info: tuple[str, ...] = option(
        (), "keys of the environment's info dict to average over final steps, such as is_success"
    )


class WinDrawLoss(NamedTuple):
    wins: int
    draws: int
    losses: int


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The per-episode returns and lengths of an evaluation."""

    returns: list[float]
    lengths: list[int]
    cut: int
    """The number of episodes truncated by `max_steps`, whose returns are incomplete."""
    policy_steps: int
    """The number of environment steps that the policy was trained for."""
    seats: dict[str, WinDrawLoss] | None = None
    """In a board game, the results by player order, with the keys `first` and `second`."""
    distinct_games: int | None = None
    """The number of distinct games. Deterministic players produce one per player order."""
    agent_returns: dict[str, list[float]] | None = None
    """In a multi-agent environment, the episode returns of each agent."""
    team_returns: dict[str, list[float]] | None = None
    final_info: dict[str, float] | None = None
    """The mean of each `log_info` value at the last step. For a flag, it is the success rate."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def standard_error(self) -> float | None:
        """The standard error of `mean`, or None for a single episode."""
        return compute_standard_error(self.returns)

    def to_json(self) -> JsonObject:
        json_object: JsonObject = {"mean": self.mean, "standard_error": self.standard_error}
        json_object |= {name: value for name, value in vars(self).items() if value is not None}
        for name, returns_by_name in (("agents", self.agent_returns), ("teams", self.team_returns)):
            if returns_by_name:
                json_object[name] = {
                    member_name: statistics.fmean(returns)
                    for member_name, returns in returns_by_name.items()
                }
        if self.seats:
            json_object["seats"] = {name: counts._asdict() for name, counts in self.seats.items()}
        return json_object
