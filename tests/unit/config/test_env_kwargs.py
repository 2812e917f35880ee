"""Any Python value in `env_kwargs` reaches the environment factory unchanged."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from probe_envs import SMALL_SAC, CounterEnv

import plywise
from plywise import UsageError
from plywise.config.env_kwargs import is_same_argument, parse_env_kwargs, serialise_env_kwargs

JSON_KWARGS = {"a": [1, 2.0, None, {"b": True}], "text": "é", "big": 2**70, "limit": float("inf")}
NON_JSON_KWARGS = {
    "goal": (0, 3),
    "path": Path("data.csv"),
    "table": np.eye(2),
    "by_index": {1: "a"},
    "scalar": np.float32(0.1),
    "names": {"a", "b"},
    "nested": [[(1,)]],
}


def test_only_values_that_round_trip_through_json_are_stored():
    assert serialise_env_kwargs(JSON_KWARGS) == JSON_KWARGS
    stored_kwargs = serialise_env_kwargs(NON_JSON_KWARGS)
    assert all(text.startswith("<object ") for text in stored_kwargs.values())
    other_stored_kwargs = serialise_env_kwargs({"goal": (0, 4), "table": 2 * np.eye(2)})
    assert all(stored_kwargs[name] != text for name, text in other_stored_kwargs.items())
    with pytest.raises(UsageError, match="must be strings"):
        parse_env_kwargs({1: 2})


@pytest.mark.slow
def test_python_values_are_passed_unchanged_and_required_on_resume():
    received_kwargs = []

    def make_env(**kwargs):
        received_kwargs.append(kwargs)
        return CounterEnv()

    options = SMALL_SAC | {
        "env_kwargs": JSON_KWARGS | NON_JSON_KWARGS,
        "out": "run",
        "resume": True,
    }
    plywise.train("sac", make_env, steps=20, **options)
    assert len(received_kwargs) >= 2
    assert all(repr(kwargs) == repr(JSON_KWARGS | NON_JSON_KWARGS) for kwargs in received_kwargs)
    with pytest.raises(UsageError, match="env_kwargs held a Python object for goal, path"):
        plywise.resume("run", env=make_env, steps=40)
    with pytest.raises(UsageError, match="different options: env_kwargs"):
        plywise.resume(
            "run", env=make_env, steps=40, env_kwargs=JSON_KWARGS | NON_JSON_KWARGS | {"goal": (1,)}
        )
    assert plywise.train("sac", make_env, steps=40, **options).summary["steps"] == 40


def test_object_mutated_by_the_environment_keeps_its_stored_representation():
    def make_env(settings):
        settings.instance_count += 1
        return CounterEnv()

    def train_agent_with_goal(goal):
        settings = SimpleNamespace(goal=goal, instance_count=0)
        options = {"env_kwargs": {"settings": settings}, "out": "run", "resume": True}
        return plywise.train("sac", make_env, steps=20, **options, **SMALL_SAC), settings

    run, settings = train_agent_with_goal(goal=1)
    assert run.policy.steps == train_agent_with_goal(goal=1)[0].policy.steps == 20
    with pytest.raises(UsageError, match="different options: env_kwargs"):
        train_agent_with_goal(goal=0)
    run = plywise.resume(run, env=make_env, steps=30, env_kwargs={"settings": settings})
    assert run.policy.steps == 30


@pytest.mark.parametrize("is_stored_as_json", [False, True])
def test_tuple_matches_a_list_only_in_a_run_stored_as_json(is_stored_as_json):
    is_match = is_same_argument([3, 3], (3, 3), is_stored_as_json=is_stored_as_json, is_strict=True)
    assert is_match == is_stored_as_json
