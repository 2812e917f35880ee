"""Measures a board game policy's strength against earlier policies and a fixed UCT search."""

import copy
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from plywise.core import pytree
from plywise.envs.factory import EnvFactory
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.results import Evaluation, EvaluationOptions
from plywise.inference.policy import Policy
from plywise.storage import schema

OPPONENT_POOL_SIZE = 3
OPENING_MOVES = 2
"""Random opening moves, without which two deterministic policies would repeat one game."""


def estimate_elo_rating(
    ratings: Sequence[float], scores: Sequence[float], game_count: int
) -> float:
    """Returns the maximum-likelihood Elo rating, found by bisection.

    `scores[i]` is the mean score of `game_count` games against an opponent rated `ratings[i]`. One
    virtual draw per opponent keeps the rating finite if all games are won or lost.
    """
    opponent_ratings = np.array(ratings)
    observed_score = (game_count * np.mean(scores) + 0.5) / (game_count + 1)
    low, high = opponent_ratings.min() - 4000, opponent_ratings.max() + 4000
    for _ in range(50):
        midpoint = (low + high) / 2
        expected_score = np.mean(1 / (1 + 10 ** ((opponent_ratings - midpoint) / 400)))
        low, high = (midpoint, high) if expected_score < observed_score else (low, midpoint)
    return float(midpoint)


def _compute_mean_score(result: Evaluation) -> float:
    """Returns the mean game score in `result`: 1 for a win, 0.5 for a draw and 0 for a loss."""
    return float(np.sign(result.returns).mean() + 1) / 2


class OpponentPool:
    """The policies of the most recent evaluations. The initial entry is untrained and rated 0."""

    def __init__(self) -> None:
        self.weights: list[PyTree] = []
        self.ratings: list[float] = []

    def add_opponent(self, weights: PyTree, rating: float) -> None:
        self.weights = [*self.weights, jax.tree.map(np.array, weights)][-OPPONENT_POOL_SIZE:]
        self.ratings = [*self.ratings, rating][-OPPONENT_POOL_SIZE:]

    def get_state_dict(self) -> pytree.Arrays:
        fields = {"policies": self.weights, "ratings": np.array(self.ratings)}
        return pytree.flatten_to_arrays(schema.OPPONENTS, fields)

    def load_state_dict(self, arrays: pytree.Arrays, template: PyTree) -> None:
        self.ratings = arrays[f"{schema.OPPONENTS}/ratings"].tolist()
        self.weights = pytree.unflatten_from_arrays(
            f"{schema.OPPONENTS}/policies", arrays, [template] * len(self.ratings)
        )


class EloEvaluator:
    """Evaluates a policy against an `OpponentPool` and, if `rollout_count` > 0, against UCT."""

    def __init__(
        self,
        env_factory: EnvFactory,
        policy: Policy,
        game_count: int,
        num_envs: int,
        rollout_count: int,
    ):
        self._opponent, self._game_count = copy.copy(policy), game_count
        options = EvaluationOptions(
            episodes=game_count, num_envs=num_envs, opening_moves=OPENING_MOVES
        )
        self._pool_evaluator, self._uct_evaluator = (
            Evaluator(env_factory, options, self._opponent, shares_policy=True),
            None,
        )
        if rollout_count:
            options = EvaluationOptions(
                episodes=game_count, num_envs=num_envs, rollouts=rollout_count
            )
            self._uct_evaluator = Evaluator(env_factory, options, "rollouts", shares_policy=True)

    def __call__(
        self,
        policy: Policy,
        opponent_pool: OpponentPool,
        seed: int,
        error_context: str,
        on_step: Callable[[], None],
    ) -> dict[str, float]:
        """Returns the Elo rating and scores of `policy` as metrics.

        `opponent_pool` is not modified: the caller adds `policy` once the evaluation has succeeded.
        """
        scores = []
        for self._opponent.weights in opponent_pool.weights:
            scores.append(
                _compute_mean_score(self._pool_evaluator(policy, seed, error_context, on_step))
            )
        metrics = {"eval/elo": estimate_elo_rating(opponent_pool.ratings, scores, self._game_count)}
        metrics["eval/score_against_previous"] = scores[-1]
        if self._uct_evaluator:
            result = self._uct_evaluator(policy, seed, error_context, on_step)
            metrics["eval/score_against_rollouts"] = _compute_mean_score(result)
        return metrics
