"""The compiled evaluation loop, against the loop that steps from Python."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator import simulate_accelerator
from gymnasium import spaces
from jax_tasks import Task, make_jax_env
from probe_envs import PgxNim

import plywise
from plywise.core.agent import AgentRequirements, Decision
from plywise.envs.factory import EnvFactory
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.results import EvaluationOptions


class FunctionAgent:
    """Selects `function(weights, observation, key)`, and counts the steps in its carry."""

    requirements = AgentRequirements()

    def __init__(self, function):
        self.options, self.function = self, function

    def init_carry(self, num_envs):
        return jnp.zeros(num_envs)

    def act(self, weights, carry, observation, action_mask, key, *, explore):
        action = self.function(weights, observation, key if explore else None)
        return Decision(action, carry + 1, {"step": carry * weights})


class NoisyWalk(plywise.JaxEnv):
    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, key):
        position = jax.random.bernoulli(key, shape=(1,)) * 1.0
        return position, position

    def step(self, position, action, key):
        position += jax.random.bernoulli(key) + jnp.sign(action)
        return position, position, position[0] / 10, position[0] > 25


def make_policy(env_factory, function, weights=1.0):
    return plywise.Policy(FunctionAgent(function), env_factory.spec, np.float32(weights))


def select_sign(weights, observation, key):
    return jnp.cos(observation) if key is None else jax.random.normal(key, observation.shape)


@pytest.mark.parametrize(
    ("deterministic", "context"), [(True, simulate_accelerator), (False, contextlib.nullcontext)]
)
def test_compiled_loop_gives_the_results_of_the_host_loop(deterministic, context):
    options = EvaluationOptions(episodes=7, num_envs=4, max_steps=50, deterministic=deterministic)
    with EnvFactory(NoisyWalk, {}) as env_factory:
        policy = make_policy(env_factory, select_sign)
        expected = Evaluator(env_factory, options, None, shares_policy=True)(policy, 0, "")
        with context():
            assert (evaluator := Evaluator(env_factory, options, None)).get_jax_loop(policy)
            assert evaluator(policy, 0, "") == expected
    assert len(set(expected.returns)) == 7 and expected.cut > 0


def test_dropped_observations_repeat_the_previous_one():
    options = EvaluationOptions(episodes=2, max_steps=9, drop_observations=1.0)
    with EnvFactory(NoisyWalk, {}) as env_factory:
        # With its first observation, this policy always moves up.
        policy = make_policy(env_factory, lambda weights, observation, key: 1.5 - observation)
        result = Evaluator(env_factory, options, None)(policy, 0, "")
    assert min(result.returns) >= sum(range(1, 10)) / 10


def select_winning_move(weights, observation, key):
    """Leaves a multiple of 3 stones if `weights` is 1, and always removes one if it is 0."""
    return ((observation.argmax(-1) % 3 == 2) * weights).astype(jnp.int32)


def test_compiled_loop_plays_against_each_traceable_opponent():
    options = EvaluationOptions(episodes=40)
    with EnvFactory(PgxNim, {}) as env_factory:
        policy, opponent = (make_policy(env_factory, select_winning_move) for _ in range(2))
        evaluator = Evaluator(env_factory, options, opponent)
        result = evaluator(policy, 0, "")
        assert result.seats == {"first": (20, 0, 0), "second": (0, 0, 20)}
        assert result.distinct_games == 2 and evaluator.get_jax_loop(policy)
        opponent.weights = np.float32(0)
        assert evaluator(policy, 0, "").returns == [1] * 40

        result = Evaluator(env_factory, options, "random")(policy, 0, "")
        assert result.seats["first"].wins == 20 > result.seats["second"].wins > 0
        options = dataclasses.replace(options, rollouts=50, opening_moves=1)
        result = Evaluator(env_factory, options, "rollouts")(policy, 0, "")
        # Both players are perfect, so the random first move decides the game.
        assert 5 < result.seats["first"].wins < 15 and 5 < result.seats["second"].wins < 15


@pytest.mark.parametrize(
    ("third_value", "weights", "message"),
    [(np.inf, 1, r"observation \(inf\)"), (1, np.nan, r"action step \(nan\)")],
)
def test_non_finite_value_is_reported_by_name(third_value, weights, message):
    task = Task(
        lambda key: 0, lambda state, key: (state + 1, jnp.where(state == 2, third_value, 0))
    )
    with EnvFactory(lambda: make_jax_env(task), {}) as env_factory:
        policy = make_policy(env_factory, lambda _, x, key: jnp.zeros(len(x), jnp.int32), weights)
        with pytest.raises(plywise.RunError, match=f"non-finite {message} in evaluation"):
            plywise.evaluate(policy, lambda: make_jax_env(task), episodes=2)
