"""Policy selection and stochastic evaluation in complete runs."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import SMALL_SAC, CounterEnv

import plywise


class RandomRewardEnv(CounterEnv):
    """One step with a standard normal reward, independent of the action."""

    def step(self, action):
        return self.count, self.np_random.normal(), True, False, {}


def test_high_score_from_noise_is_not_selected_confirmed_or_reported():
    options = SMALL_SAC | {"steps": 200, "eval_every": 20, "eval_episodes": 4}
    run = plywise.train("sac", RandomRewardEnv, until=0.3, **options)
    scores = [row["eval/mean_return"] for row in run.history]
    assert max(scores) > 0.3 and any("eval/confirmation_return" in row for row in run.history)
    assert not run.summary["reached"]
    assert run.policy.steps == run.summary["best_steps"] == 200
    assert run.summary["best_return"] not in scores


class AliasedEnv(gymnasium.Env):
    """Rewards 1 if the action differs from the previous action, which is not observed."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = float(self.actions[-1:] == [1 - action])
        self.actions.append(action)
        return np.zeros(1, np.float32), reward, False, len(self.actions) == 21, {}


def test_run_warns_when_sampling_outperforms_deterministic_actions(caplog):
    run = plywise.train("a2c", AliasedEnv, steps=400, num_envs=2, eval_episodes=10)
    assert "pass deterministic=False" in caplog.text
    assert run.history[-1]["eval/sampled_return"] > 7 > run.summary["eval_return"] == 0
    sampled_result = plywise.evaluate(run.policy, AliasedEnv, deterministic=False)
    assert sampled_result.mean == pytest.approx(10, abs=2) and sampled_result.standard_error > 0
    assert (
        plywise.evaluate(run.policy, AliasedEnv, deterministic=False).returns
        == sampled_result.returns
    )

    def sample_actions(seed):
        run.policy.reset(seed=seed)
        return [run.policy.act([0], deterministic=False) for _ in range(40)]

    initial_actions, same_seed_actions, unseeded_actions, other_seed_actions = map(
        sample_actions, (0, 0, None, 1)
    )
    assert initial_actions == same_seed_actions
    assert all(
        a != b
        for a, b in itertools.combinations(
            (initial_actions, unseeded_actions, other_seed_actions), 2
        )
    )
    with pytest.raises(plywise.UsageError, match="deterministic has no effect on a function"):
        plywise.evaluate(lambda _: 0, AliasedEnv, deterministic=False)
