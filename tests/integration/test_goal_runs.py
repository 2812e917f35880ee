"""Complete runs with hindsight experience replay and with demonstrations."""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
import pytest
from assertions import assert_same_run
from goal_envs import SMALL_HER, BitFlipEnv, JaxBitFlipEnv, record_bit_flips
from gymnasium.wrappers import TransformReward

import plywise
from plywise import UsageError
from plywise.envs.factory import EnvFactory
from plywise.storage.run_directory import RunDirectory
from plywise.training.goal_relabeller import is_goal_conditioned

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("env", "options"),
    [(BitFlipEnv, {"simulator": True, "prioritised": True}), (JaxBitFlipEnv, {})],
)
def test_run_with_her_and_demonstrations_resumes_exactly_without_the_file(env, options):
    np.savez("demonstrations.npz", **(dataset := record_bit_flips(4)))
    options = SMALL_HER | options | {"data": "demonstrations.npz", "steps": 128, "log_every": 32}
    expected_run = plywise.train("dqn", env, out="expected", **options)
    assert expected_run.config["her"] is True
    plywise.train("dqn", env, out="resumed", **options | {"steps": 32})
    Path("demonstrations.npz").unlink()
    assert_same_run(plywise.resume("resumed", env=env, steps=128), expected_run)
    arrays = RunDirectory(expected_run).load_latest_checkpoint()[0]
    assert arrays["replay/reserved_count"] == len(dataset["rewards"]) + 4
    first_goal = dataset["observations/desired_goal"][0]
    assert arrays["replay/observations"][0, 3:].tolist() == first_goal.tolist()


def test_mismatch_in_a_compiled_rollout_reports_the_values_and_leaves_no_run():
    class ScaledRewardEnv(JaxBitFlipEnv):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 3 * super().compute_reward(achieved_goal, desired_goal, info)

    with pytest.raises(UsageError, match=r"returns -3 for .* has the reward -1.*--no-her"):
        plywise.train("dqn", ScaledRewardEnv, out="run", her=True, **SMALL_HER)
    assert not RunDirectory("run").has_run()


@pytest.mark.parametrize("first_mismatch_step", [0, 16])
def test_default_her_is_disabled_by_a_mismatch_and_the_run_continues(first_mismatch_step, caplog):
    step_counter = itertools.count()

    def make_env():
        return TransformReward(
            BitFlipEnv(), lambda reward: reward + (next(step_counter) >= first_mismatch_step)
        )

    options = {name: x for name, x in SMALL_HER.items() if name in plywise.DQN.get_names()}
    run_options = {"num_envs": 2, "eval_episodes": 0, "workers": 0, "resume": True, "out": "run"}
    run = plywise.train(plywise.DQN(**options), make_env, steps=16, **run_options)
    assert run.config["her"] is (first_mismatch_step > 0)
    plywise.resume("run", env=make_env, steps=32)
    run = plywise.train(plywise.DQN(**options), make_env, steps=32, **run_options)
    assert (run.config["her"], run.summary["steps"]) == (False, 32)
    assert caplog.text.count("her is off from the last checkpoint on, because compute_rew") == 1


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {"her": True}, "her requires a Dict observation .* CartPole-v1 lacks"),
        ("CartPole-v1", {"her_fraction": 0.5}, "her_fraction has no effect unless her is on"),
        (BitFlipEnv, {"demonstration_fraction": 0.1}, "has no effect without data"),
        (BitFlipEnv, {"data": record_bit_flips(4), "batch_size": 1}, "at least 2 transitions"),
        (BitFlipEnv, {"data": record_bit_flips(40)}, r"replay_size of at least \d+, got 60"),
        (
            BitFlipEnv,
            {
                "data": (dataset := record_bit_flips(4)) | {"rewards": dataset["rewards"] + 7},
                "her": True,
            },
            "but that step of data has the reward",
        ),
    ],
)
def test_invalid_options_are_rejected_before_training(env, options, message):
    with pytest.raises(UsageError, match=message):
        plywise.train("dqn", env, out="run", **SMALL_HER | options)
    assert not Path("run").exists()


def test_evaluation_reports_the_success_rate():
    def flip_first_bit(observation):
        return 0

    result = plywise.evaluate(flip_first_bit, BitFlipEnv, episodes=40, log_info=["is_success"])
    success_rate = np.mean(np.add(result.returns, result.lengths))
    assert 0 < success_rate < 1 and result.final_info == {"is_success": pytest.approx(success_rate)}
    with pytest.raises(UsageError, match=r"last step contains \['success'\]"):
        plywise.evaluate(flip_first_bit, BitFlipEnv, episodes=1, log_info=["success"])


@pytest.mark.skipif(not importlib.util.find_spec("gymnasium_robotics"), reason="needs robotics")
def test_robotics_id_is_a_goal_conditioned_simulator():
    with EnvFactory("PointMaze_UMaze-v3", {}) as factory:
        assert factory.is_simulator and is_goal_conditioned(factory, warn=False)
