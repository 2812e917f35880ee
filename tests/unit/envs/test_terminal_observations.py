"""The observation of a terminated step may be anything, in JAX and PettingZoo environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collection_helpers import collect_transitions
from jax_tasks import (
    PPO,
    RUN,
    TIME_LIMIT,
    Task,
    make_gymnax_env,
    make_jax_env,
    make_jaxmarl_env,
    make_pgx_env,
)
from multi_agent_envs import DynamicAgentsEnv

import plywise
from plywise import RunError
from plywise.envs.factory import EnvFactory
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.envs.simulators.implementations import JaxSimulator


def make_counter_task(terminal_value, length=3):
    """Observes 1, 2 and so on, and `terminal_value` from the step that terminates."""

    def step(count, key):
        return count + 1, jnp.where(count + 1 >= length, terminal_value, count + 1.0)

    return Task(lambda key: 0, step, lambda count: count == length)


@pytest.mark.parametrize("make_env", [make_jax_env, make_gymnax_env, make_pgx_env])
@pytest.mark.slow
def test_invalid_terminal_observation_is_replaced_by_the_previous_one(make_env):
    transitions = collect_transitions(lambda: make_env(make_counter_task(np.nan)), 4)
    assert transitions.next_observation.ravel().tolist() == [1, 2, 2, 1]
    assert transitions.terminated.ravel().tolist() == [False, False, True, False]


@pytest.mark.parametrize(("value", "expected"), [(1e9, 2), (100, 100)])
def test_terminal_observation_is_kept_unless_it_is_a_sentinel(value, expected):
    transitions = collect_transitions(lambda: make_jax_env(make_counter_task(value)), 3)
    assert transitions.next_observation[2, 0, 0] == expected


def test_non_finite_observation_at_truncation_still_fails():
    task = make_counter_task(np.nan, TIME_LIMIT)._replace(is_terminal=lambda count: False)
    with pytest.raises(RunError, match="non-finite next observation"):
        collect_transitions(lambda: make_jax_env(task), TIME_LIMIT)


@pytest.mark.slow
def test_training_and_evaluation_accept_episodes_that_end_in_nan():
    def step(remaining_steps, key):
        return remaining_steps - 1, jnp.where(remaining_steps > 1, 1.0, np.nan)

    # Episodes differ in length, so evaluation keeps stepping those that have terminated.
    task = Task(
        lambda key: jax.random.randint(key, (), 1, 5),
        step,
        lambda remaining_steps: remaining_steps == 0,
    )
    run = plywise.train("ppo", lambda: make_jax_env(task), steps=16, **PPO | RUN)
    result = plywise.evaluate(run.policy, lambda: make_jax_env(task), episodes=8)
    assert len(set(result.lengths)) > 1
    assert result.returns == [length - 1 for length in result.lengths]


def test_width_planner_simulator_replaces_a_nan_terminal_observation():
    with EnvFactory(lambda: make_jax_env(make_counter_task(np.nan, 1)), {}) as envs:
        simulator = JaxSimulator(envs.first_env, 1)
        ((_, time_step),) = simulator.simulate_steps([simulator.start_episode(0)[0]], [0])
    assert time_step.terminated and time_step.observation.tolist() == [0]


@pytest.mark.parametrize("length", [1, TIME_LIMIT])
def test_jaxmarl_agent_may_terminate_in_nan_even_at_the_time_limit(length):
    with EnvFactory(lambda: make_jaxmarl_env(make_counter_task(np.nan, length)), {}) as envs:
        vector_env = JaxVectorEnv(envs.first_env)
        vector_env.reset([0])
        for _ in range(length):
            time_step = vector_env.step(np.zeros((1, 1), np.float32), np.ones(1, bool))
    assert time_step.terminated[0] and time_step.observation.tolist() == [[0, 0]]


@pytest.mark.parametrize("value", [np.float32([np.nan]), None])
def test_terminated_agent_of_a_parallel_environment_may_return_any_observation(value):
    class InvalidObservationEnv(DynamicAgentsEnv):
        def step(self, actions):
            observations, rewards, terminations, *other_values = super().step(actions)
            invalid_observations = {
                agent: value for agent, is_set in terminations.items() if is_set
            }
            return observations | invalid_observations, rewards, terminations, *other_values

    def collect_observations(make_env):
        with EnvFactory(make_env, {}) as envs:
            observation_history = [envs.first_env.reset(0).observation]
            for _ in range(6):
                observation_history.append(envs.first_env.step((0, 0, 0, 0)).observation)
        return np.array(observation_history).tolist()

    assert collect_observations(InvalidObservationEnv) == collect_observations(DynamicAgentsEnv)


@pytest.mark.parametrize("value", [{"observation": np.full((3, 3, 2), np.nan)}, None])
def test_terminated_turn_based_game_may_return_any_observation(value, monkeypatch):
    pettingzoo = pytest.importorskip("pettingzoo")
    monkeypatch.setattr("plywise.envs.games.property_detection.HOST_EPISODE_COUNT", 2)

    class InvalidObservationEnv(pettingzoo.utils.BaseWrapper):
        def observe(self, agent):
            return value if any(self.terminations.values()) else super().observe(agent)

    transitions = collect_transitions(
        lambda: InvalidObservationEnv(pettingzoo.make("aec", "classic/tictactoe-v3")), 7
    )
    assert transitions.terminated[6, 0] and not transitions.next_observation[6].any()
