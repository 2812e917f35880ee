"""HER solves bit flipping, on which random exploration almost never finds the reward."""

from functools import partial

import pytest
from goal_envs import JaxBitFlipEnv

import plywise


@pytest.mark.slow
@pytest.mark.usefixtures("_optimize_run_time")
def test_her_solves_bit_flipping():
    options = {"hidden_sizes": (64,), "batch_size": 64, "updates_per_step": 0.125}
    options |= {"steps": 20_000, "log_every": 4000, "replay_size": 30_000, "eval_episodes": 0}
    env = partial(JaxBitFlipEnv, bit_count=12)
    run = plywise.train("dqn", env, log_info=["is_success"], **options)
    assert run.history[-1]["final_info/is_success"] >= 0.8
