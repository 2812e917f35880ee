"""`plywise check`, on environments that each have one defect."""

import itertools
import json
import shlex
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import probe_games
import pytest
from gymnasium import spaces
from probe_envs import CounterEnv, MatchingPennies, RecallEnv

import plywise
from plywise.agents.registry import ALGORITHMS
from plywise.cli.main import main

SHARED_STATE = {}


class DriftEnv(gymnasium.Env):
    """A valid environment, except for the given `defect`."""

    observation_space = spaces.Box(-5, 5, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, defect=None):
        self.defect, self.array, self.accumulated_drift = defect, np.zeros(1), 0.0
        self.state = SHARED_STATE if defect == "shared" else {}
        if defect == "timestamp":
            self.observation_space = spaces.Box(0, np.inf, (1,), np.float64)
        if defect == "text":
            self.observation_space = spaces.Text(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.defect == "unseeded" else seed)
        self.state["position"], self.time = self.np_random.uniform(-1, 1), 0
        return self.get_observation(), {}

    def get_observation(self):
        offset = {"bounds": 5.5, "timestamp": 1.7e9, "nan": np.nan}.get(self.defect, 0)
        self.array[:] = (
            0
            if self.defect == "constant_observation"
            else self.state["position"] + offset * (self.time == 3)
        )
        if self.defect == "shape" and self.time == 3:
            return np.zeros(2)
        return self.array if self.defect == "reuse" else self.array.copy()

    def step(self, action):
        defect, self.time, self.accumulated_drift = (
            self.defect,
            self.time + 1,
            self.accumulated_drift + (self.defect == "wear"),
        )
        noise = {"global": np.random.random, "noisy": self.np_random.random}.get(defect, float)()
        displacement = (action - 0.5) / 2 + 1e-3 * (noise + self.accumulated_drift)
        position = self.state["position"] = float(
            np.clip(self.state["position"] + displacement, -4, 4)
        )
        reward = {"flat": 0, "list": [1, 2]}.get(defect, -abs(position))
        if self.time == 5:
            reward = {"infinite": -np.inf, "outlier": -1e9}.get(defect, reward)
            reward = 1 / 0 if defect == "raises" else reward
        is_out_of_bounds, is_at_time_limit = (
            abs(position) > 1.5 and defect != "non_terminating",
            self.time == 20 and defect != "non_terminating",
        )
        done_flags = {
            "limit": (is_out_of_bounds or is_at_time_limit, False),
            "both": (is_out_of_bounds or is_at_time_limit, is_at_time_limit),
        }.get(defect, (is_out_of_bounds, is_at_time_limit))
        info = {"action_mask": [defect != "no move"] * 2} if defect in ("no move", "mask") else {}
        result = self.get_observation(), reward, *done_flags, info
        return result[:3] + result[4:] if defect == "old" else result


def get_errors_and_warnings(report):
    return [(x.level, x.topic) for x in report.findings if x.level in ("fault", "warning")]


def get_finding(report, topic):
    return next(finding for finding in report.findings if finding.topic == topic)


@pytest.mark.parametrize(
    ("defect", "level", "topic", "message"),
    [
        ("text", "fault", "opening", "no fixed size"),
        ("old", "fault", "running", "step must return"),
        ("shape", "fault", "running", "at step 3 of episode 1, observation has shape (2,)"),
        ("list", "fault", "running", "reward must be a scalar"),
        ("no move", "fault", "running", "allows no action"),
        ("raises", "fault", "running", "ZeroDivisionError: division by zero (" + __file__),
        ("nan", "fault", "observations", "non-finite observation (nan)"),
        ("bounds", "fault", "observations", "outside its bounds -5 to 5"),
        ("reuse", "warning", "observations", "overwritten"),
        ("limit", "fault", "endings", "exactly step 20"),
        ("both", "fault", "endings", "exactly step 20"),
        ("non_terminating", "warning", "endings", "no episode ended within 1,000 steps"),
        ("infinite", "fault", "rewards", "-inf"),
        ("outlier", "warning", "rewards", "1e+09"),
        ("flat", "warning", "rewards", "were 0"),
        ("constant_observation", "warning", "observations", "observation is constant"),
        ("mask", "fault", "masks", "at some steps and none at others"),
        ("unseeded", "fault", "seeding", "gave different initial observations"),
        ("global", "fault", "seeding", "a different result at step 1"),
        ("shared", "fault", "seeding", "while a second instance also steps"),
        ("wear", "warning", "seeding", "persists across reset"),
    ],
)
def test_each_defect_produces_exactly_one_finding(defect, level, topic, message):
    report = plywise.check(
        DriftEnv, env_kwargs={"defect": defect}, simulator=True, steps=1000, seconds=99
    )
    assert get_errors_and_warnings(report) == [(level, topic)]
    assert message in get_finding(report, topic).text
    assert get_finding(report, topic).remedy
    assert report.ok == (level == "warning")


def test_large_observation_offset_is_reported():
    report = plywise.check(DriftEnv, env_kwargs={"defect": "timestamp"}, steps=50)
    assert any("1.7e+09" in finding.text for finding in report.findings)


def test_valid_environment_has_no_problems_and_stochasticity_excludes_only_planners():
    deterministic_report, stochastic_report = (
        plywise.check(DriftEnv, env_kwargs={"defect": defect}, simulator=True, steps=1000)
        for defect in (None, "noisy")
    )
    assert (
        get_errors_and_warnings(deterministic_report)
        == get_errors_and_warnings(stochastic_report)
        == []
    )
    assert {*deterministic_report.fits} - {*stochastic_report.fits} == {"alphazero", "pi-iw"}
    assert sorted([*deterministic_report.fits, *deterministic_report.unfit]) == sorted(ALGORITHMS)
    assert "continuous" in deterministic_report.unfit["td3"]
    assert (
        stochastic_report.command
        == "plywise.train('ppo', DriftEnv, env_kwargs={'defect': 'noisy'}, simulator=True)"
    )


def test_fixed_length_task_is_not_reported_as_a_time_limit():
    class ObservedTimeEnv(CounterEnv):
        def step(self, action):
            observation, _, *other_values = super().step(action)
            return observation.copy(), float(action), *other_values

    class FinalRewardEnv(RecallEnv):
        def step(self, action):
            self.step_count = getattr(self, "step_count", 0) % 12 + 1
            return (
                np.zeros(self.observation_space.shape),
                self.step_count // 12,
                self.step_count == 12,
                0,
                {},
            )

    observed_time_report = plywise.check(
        lambda: ObservedTimeEnv(length=12, end_type="terminated"), steps=200
    )
    delayed_reward_report = plywise.check(FinalRewardEnv, steps=200)
    assert (
        get_finding(observed_time_report, "endings").level
        == get_finding(delayed_reward_report, "endings").level
        == "ok"
    )


@pytest.mark.parametrize(
    ("name", "expected_algorithm"),
    [
        ("CartPole-v1", "ppo"),
        ("MountainCar-v0", "ppo"),
        ("Pendulum-v1", "flash-sac"),
        ("CliffWalking-v1", "ppo"),
        ("Blackjack-v1", "ppo"),
        ("maze/open", "pi-hiw"),
        ("pettingzoo/mpe2.simple_spread_v4", "masac"),
    ],
)
def test_standard_environments_have_no_problems(name, expected_algorithm):
    if "mpe2" in name:
        pytest.importorskip("mpe2")
    report = plywise.check(name, steps=120 if "/" in name else 1000)
    assert get_errors_and_warnings(report) == []
    assert report.recommended_algorithm == expected_algorithm
    assert report.command.startswith(f"plywise train {expected_algorithm} ")


def test_physical_system_is_never_copied_replayed_or_opened_twice():
    class PhysicalEnv(DriftEnv):
        instances: ClassVar = []

        def __init__(self):
            super().__init__("unseeded")
            self.steps, self.closed = 0, False
            self.instances.append(self)

        def step(self, action):
            self.steps += 1
            return super().step(action)

        def close(self):
            self.closed = True

        def __deepcopy__(self, memo):
            raise AssertionError("it was copied")

    report = plywise.check(PhysicalEnv, steps=77)
    assert [(env.steps, env.closed) for env in PhysicalEnv.instances] == [(77, True)]
    assert (report.ok, get_errors_and_warnings(report)) == (True, [("warning", "seeding")])
    assert get_finding(report, "restoring").level == "untried"
    assert "not tested" in report.unfit["alphazero"]


def test_check_of_a_slow_non_terminating_environment_times_out_and_suggests_workers(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(ticks)))
    report = plywise.check(DriftEnv, env_kwargs={"defect": "non_terminating"}, seconds=40)
    assert get_finding(report, "running").text.startswith(("10 ", "11 ", "12 "))
    assert (get_finding(report, "endings").level, get_errors_and_warnings(report)) == (
        "untried",
        [],
    )
    assert "--workers 8" in get_finding(report, "speed").remedy


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (probe_games.MutatingGame, "changed its state in place"),
        (probe_games.NoLegalMoveGame, "returned no move"),
        (probe_games.HiddenStateGame, "hidden information"),
        (MatchingPennies, "hidden information"),
    ],
)
def test_invalid_games_fail_the_check(game, message):
    report = plywise.check(game, steps=50)
    assert (report.ok, report.fits, report.command) == (False, [], None)
    assert message in json.dumps(report.to_json())


def test_valid_game_is_compatible_with_muzero_and_alphazero():
    report = plywise.check(probe_games.Nim, steps=50)
    assert (get_errors_and_warnings(report), report.fits) == ([], ["muzero", "alphazero"])


def test_command_prints_the_full_report_and_exits_with_2_on_an_error(capsys):
    Path("my env.py").write_text(f"from {__name__} import DriftEnv\nprint('noise')\n")
    command = ["check", "my env.py:DriftEnv", "--steps=50", "--env-kwargs", '{"defect": "nan"}']
    assert main([*command, "--json"]) == 2
    data = json.loads(capsys.readouterr().out)
    assert (data["ok"], "ppo" in data["fits"], len(data["findings"])) == (False, True, 10)
    assert main(command) == 2
    text = capsys.readouterr().out
    assert "FAULT    observations" in text
    assert data["recommended_algorithm"] == "ppo" and "Recommended: ppo. It supports" in text
    assert shlex.split(text.splitlines()[-1]) == [
        "plywise",
        "train",
        "ppo",
        command[1],
        *command[3:],
    ]
    assert main(command[:3]) == 0
    assert main(["check", "CartPole-v1", "--env-kwargs", '{"poles": 2}']) == 2
    assert "could not create the environment" in capsys.readouterr().err
