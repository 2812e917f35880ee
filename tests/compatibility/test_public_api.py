"""Programs written against commit d249036 keep working.

Additions and changed default values pass. Removals, renames and reordering fail. Each algorithm's
metric keys are compared in `test_stored_runs.py`, where the algorithm is already compiled.
"""

import importlib.util
import json
import os
import shutil
import signal

import gymnasium
import jax.numpy as jnp
import pytest
from public_api import (
    JSON_COMMANDS,
    PPO_FLAGS,
    SNAPSHOT_PATH,
    describe_flags,
    describe_json_keys,
    describe_names,
    describe_signatures,
    run_command,
)
from stored_cases import FIXTURE_DIRECTORY, ON_POLICY, SHORT

import plywise
from plywise import extend

RELEASED = json.loads(SNAPSHOT_PATH.read_text())


def find_missing(expected, actual):
    missing = {key: set(names) - set(actual.get(key, ())) for key, names in expected.items()}
    return {key: names for key, names in missing.items() if names}


def test_names_options_and_result_fields_remain():
    assert find_missing(RELEASED["names"], describe_names()) == {}


def test_signatures_accept_released_calls():
    signatures = describe_signatures()
    for name, expected in RELEASED["signatures"].items():
        actual = signatures[name]
        assert actual["positional"][: len(expected["positional"])] == expected["positional"], name
        assert set(expected["names"]) <= set(actual["names"]), name
        assert set(expected["variadic"]) <= set(actual["variadic"]), name
        assert set(actual["required"]) <= set(expected["required"]), name


def test_commands_flags_and_choices_remain():
    assert find_missing(RELEASED["flags"], describe_flags()) == {}


@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_json_keys_remain(name):
    module = {"tune": "optuna", "eval of several agents": "mpe2"}.get(name)
    if module and not importlib.util.find_spec(module):
        pytest.skip(f"requires {module}")
    assert set(RELEASED["json_keys"][name]) - set(describe_json_keys(name)) == set()


def test_run_policy_and_extension_attributes_remain():
    run = plywise.Run(shutil.copytree(FIXTURE_DIRECTORY / "mbpo", "run"))
    assert run.path.name == "run" and isinstance(run.policy, plywise.Policy)
    assert isinstance(run.policy.model, plywise.Model)

    spec = extend.Spec(
        observation_space=gymnasium.spaces.Box(0, 1, (3,)),
        action_space=gymnasium.spaces.Discrete(2),
    )
    assert spec.observations.size == 3 and spec.observations.as_vector(jnp.ones(3)).shape == (3,)
    assert (list(spec.actions.sizes), spec.actions.dimensions) == ([2], 0)

    optimizer, parameters = extend.LearningOptions().make_optimizer(), jnp.zeros(2)
    step = optimizer.step(parameters, jnp.ones(2), optimizer.init(parameters))
    assert (step.parameters < 0).all() and step.state is not None


def test_episode_metric_keys_remain():
    run = plywise.train("ppo", "CartPole-v1", **ON_POLICY | SHORT, steps=64)
    stored = plywise.Run(FIXTURE_DIRECTORY / "ppo")
    assert set().union(*stored.history) <= set().union(*run.history)
    assert stored.summary.keys() <= run.summary.keys()


class NonFiniteReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return float("nan")


class SignallingReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        if not getattr(self, "has_signalled", False):
            self.has_signalled = True
            os.kill(os.getpid(), signal.SIGTERM)
        return reward


def make_failing_env(**kwargs):
    return NonFiniteReward(gymnasium.make("CartPole-v1", **kwargs))


def make_signalling_env(**kwargs):
    return SignallingReward(gymnasium.make("CartPole-v1", **kwargs))


def make_interrupted_env(**kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("env", "exit_code"),
    [
        ("NoSuchEnv-v0", 2),
        ("envs.py:make_failing_env", 1),
        ("envs.py:make_signalling_env", 75),
        ("envs.py:make_interrupted_env", 130),
    ],
    ids=["usage", "failure", "stopped", "interrupted"],
)
def test_exit_codes_remain(env, exit_code):
    shutil.copy(__file__, "envs.py")
    assert run_command(f"train ppo {env} {PPO_FLAGS} --num-envs 1")[0] == exit_code


def test_exception_hierarchy_remains():
    assert issubclass(plywise.UsageError, plywise.PlywiseError)
    assert issubclass(plywise.RunError, plywise.PlywiseError)
    assert issubclass(plywise.Stopped, KeyboardInterrupt)
