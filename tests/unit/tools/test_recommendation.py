"""The rules by which `check` recommends an algorithm."""

import re
from pathlib import Path

import pytest

from plywise.agents.registry import ALGORITHMS
from plywise.tools.validation.recommendation import RULES, TaskProfile, recommend_algorithm

PAGE = Path(__file__).parents[3] / "docs/algorithm-selection.md"


def test_manual_shows_the_rules_in_their_order():
    table = re.search(r"(^\|.*\n)+", PAGE.read_text("utf-8"), re.M)[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert [
        (description, tuple(re.findall(r"`(.+?)`", algorithms)), reason)
        for description, algorithms, reason in rows
    ] == [(rule.task_description, rule.algorithms, rule.reason) for rule in RULES]


def test_rules_name_only_registered_algorithms():
    assert {algorithm for rule in RULES for algorithm in rule.algorithms} <= ALGORITHMS.keys()


@pytest.mark.parametrize(
    ("properties", "compatible_algorithms", "expected"),
    [
        ({"is_multi_agent": True}, "maddpg matd3 masac", "masac"),
        ({"is_multi_agent": True}, "maddpg", "maddpg"),
        ({"is_two_player": True, "has_sparse_reward": True}, "muzero alphazero", "alphazero"),
        ({"is_two_player": True}, "muzero", "muzero"),
        ({"has_sparse_reward": True}, "alphazero pi-iw pi-hiw ppo", "pi-hiw"),
        ({"is_goal_conditioned": True, "has_sparse_reward": True}, "pi-hiw ppo sac dqn", "dqn"),
        ({"has_sparse_reward": True}, "muzero dqn ppo", "ppo"),
        ({"has_continuous_actions": True}, "ppo sac flash-sac", "flash-sac"),
        ({"has_continuous_actions": True, "step_seconds": 1.0}, "a2c ppo", "ppo"),
        ({"step_seconds": 1e-3}, "pi-iw ppo sac dqn", "dqn"),
        ({"step_seconds": 9e-4}, "pi-iw ppo sac dqn", "ppo"),
    ],
)
def test_first_matching_rule_with_a_compatible_algorithm_applies(
    properties, compatible_algorithms, expected
):
    task = TaskProfile(**properties)
    assert recommend_algorithm(task, compatible_algorithms.split()).algorithm == expected
