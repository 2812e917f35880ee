"""The rules by which `check` recommends an algorithm. The manual shows the same table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from plywise.core.environment import BatchedEnvironment, CompiledEnvironment
from plywise.tools.validation.findings import has_no_positive_reward
from plywise.tools.validation.random_rollout import RandomRollout
from plywise.training.goal_relabeller import is_goal_conditioned

SLOW_STEP_SECONDS = 1e-3


class TaskProfile(NamedTuple):
    """The properties of an environment that the rules depend on."""

    is_multi_agent: bool = False
    is_two_player: bool = False
    is_goal_conditioned: bool = False
    has_continuous_actions: bool = False
    has_sparse_reward: bool = False
    step_seconds: float = 0.0
    """The median duration of one instance's step. It is 0 if training compiles the environment."""

    @classmethod
    def from_rollout(cls, rollout: RandomRollout) -> Self:
        spec, env, step_seconds = rollout.spec, rollout.env_factory.first_env, 0.0
        if rollout.step_times and not isinstance(env, CompiledEnvironment):
            instance_count = env.num_envs if isinstance(env, BatchedEnvironment) else 1
            step_seconds = float(np.median(rollout.step_times, axis=0)[0]) / instance_count
        return cls(
            is_multi_agent=bool(spec.agents),
            is_two_player=spec.players > 1,
            is_goal_conditioned=is_goal_conditioned(rollout.env_factory, warn=False),
            has_continuous_actions=bool(spec.actions.dimensions),
            has_sparse_reward=has_no_positive_reward(rollout),
            step_seconds=step_seconds,
        )


class Rule(NamedTuple):
    task_description: str
    matches: Callable[[TaskProfile], bool]
    """Omits the conditions that the algorithms' compatibility already implies."""
    algorithms: tuple[str, ...]
    """In order of preference."""
    reason: str


RULES = (
    Rule(
        "Multi-agent, with simultaneous moves",
        lambda task: task.is_multi_agent,
        ("masac", "matd3"),
        "Centralised critics see every agent, and each actor only its own observation",
    ),
    Rule(
        "A two-player board game",
        lambda task: task.is_two_player,
        ("alphazero", "muzero"),
        "It learns by self-play with tree search",
    ),
    Rule(
        "Goal-conditioned, with the GoalEnv interface",
        lambda task: task.is_goal_conditioned,
        ("dqn", "sac"),
        "Hindsight experience replay learns from episodes that miss their goal",
    ),
    Rule(
        "A deterministic simulator with discrete actions, where a random policy finds no reward",
        lambda task: task.has_sparse_reward,
        ("pi-hiw", "pi-iw"),
        "It explores by novelty, which needs no reward",
    ),
    Rule(
        "Continuous, bounded actions",
        lambda task: task.has_continuous_actions,
        ("flash-sac", "sac"),
        "It is off-policy, and needs far fewer steps than PPO for continuous control",
    ),
    Rule(
        f"Discrete actions, and a step takes {SLOW_STEP_SECONDS * 1000:g} ms or more",
        lambda task: task.step_seconds >= SLOW_STEP_SECONDS,
        ("dqn",),
        "It is off-policy, and reuses each transition many times",
    ),
    Rule(
        "Anything else",
        lambda _: True,
        ("ppo",),
        "It supports every space, and takes the least time per step",
    ),
)


class Recommendation(NamedTuple):
    algorithm: str
    reason: str


def recommend_algorithm(task: TaskProfile, compatible_algorithms: Sequence[str]) -> Recommendation:
    """Applies the first of `RULES` that matches `task` and names a compatible algorithm.

    `compatible_algorithms` must not be empty.
    """
    for rule in RULES:
        for algorithm in rule.algorithms:
            if rule.matches(task) and algorithm in compatible_algorithms:
                return Recommendation(algorithm, rule.reason)
    return Recommendation(compatible_algorithms[0], "No preferred algorithm is compatible")
