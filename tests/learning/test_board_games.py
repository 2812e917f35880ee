"""AlphaZero and MuZero learn a small two-player game."""

import numpy as np
import pytest
from assertions import assert_same_run
from probe_envs import SMALL_MUZERO, PgxNim
from probe_games import Nim

import plywise
from plywise import AlphaZero
from plywise.config.run_options import RunOptions

pytestmark = pytest.mark.slow


ALPHAZERO_OPTIONS = {
    name: x
    for name, x in SMALL_MUZERO.items()
    if name in AlphaZero.get_names() + RunOptions.get_names()
}
ALPHAZERO_OPTIONS |= {
    "eval_rollouts": 0,
    "updates_per_step": 0.1,
    "log_every": 500,
    "eval_every": 1000,
}


@pytest.mark.parametrize("game", [Nim, PgxNim], ids=["in Python", "compiled"])
def test_alphazero_learns_both_player_orders_and_resumes_exactly(game):
    options = ALPHAZERO_OPTIONS | {"num_envs": 4, "eval_opponent": "perfect", "eval_episodes": 4}
    uninterrupted_run = plywise.train("alphazero", game, steps=4000, out="uninterrupted", **options)
    observations = np.eye(6)
    assert [
        uninterrupted_run.policy.act(observations[n], [1, n > 1]) + 1 for n in (5, 4, 2, 1)
    ] == [
        2,
        1,
        2,
        1,
    ]
    last_record = uninterrupted_run.history[-1]
    assert last_record["eval/first_wins"] == last_record["eval/second_losses"] == 2
    # Each move costs one simulator call, plus one for each of its four simulations.
    assert last_record["replay/total_games"] * 3 * 5 <= last_record["steps"] == 4000
    assert np.isfinite(last_record["eval/elo"])
    plywise.train("alphazero", game, steps=2000, out="resumed", **options)
    assert_same_run(
        "uninterrupted", plywise.resume("resumed", env=game, steps=4000), compare_metrics=False
    )


def test_muzero_learns_a_python_game_and_is_scored_against_rollouts():
    options = SMALL_MUZERO | {"num_envs": 8, "updates_per_step": 0.25, "log_every": 1000}
    run = plywise.train("muzero", Nim, steps=2400, eval_every=1200, **options)
    observations = np.eye(6)
    assert [run.policy.act(observations[n], [1, n > 1]) + 1 for n in (5, 4, 2, 1)] == [2, 1, 2, 1]
    # Under optimal play, the first player wins.
    assert run.history[-1]["eval/score_against_rollouts"] == 0.5
