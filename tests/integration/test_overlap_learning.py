"""Runs with `overlap_learning`."""

import pytest
from assertions import assert_same_run
from probe_envs import PgxNim

import plywise

OPTIONS = {"overlap_learning": True, "eval_episodes": 0}


@pytest.mark.parametrize("rollout_steps", [4, 8])
def test_resuming_is_exact_with_the_compiled_and_the_numpy_actor(rollout_steps):
    options = OPTIONS | {"num_envs": 2, "hidden_sizes": (), "rollout_steps": rollout_steps}
    plywise.train("a2c", "CartPole-v1", out="uninterrupted", steps=96, **options)
    plywise.train("a2c", "CartPole-v1", out="resumed", steps=48, **options)
    plywise.resume("resumed", steps=96)
    assert_same_run("uninterrupted", "resumed", compare_metrics=False)


@pytest.mark.parametrize(
    ("algorithm", "env", "reason"),
    [("sac", "Pendulum-v1", "with a replay buffer"), ("muzero", PgxNim, "on a JAX environment")],
)
def test_the_option_is_rejected_where_it_has_no_effect(algorithm, env, reason):
    with pytest.raises(plywise.UsageError, match=f"overlap_learning has no effect {reason}"):
        plywise.train(algorithm, env, **OPTIONS)
