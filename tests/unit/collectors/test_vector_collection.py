"""Collection from Gymnasium vector environments, in each autoreset mode."""

import functools
import itertools

import gymnasium
import jax
import numpy as np
import pytest
import vector_probes as probes
from collection_helpers import FirstLegalAgent
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from vector_probes import NativeCountingEnvs, make_counting_envs

from plywise.collectors.base import CollectionInterrupted, StepCounters
from plywise.collectors.episode_queue import EpisodeQueue
from plywise.collectors.factory import create_collector
from plywise.core.agent import Schedule
from plywise.core.timestep import Transition
from plywise.envs.factory import EnvFactory

NEXT_STEP = AutoresetMode.NEXT_STEP
VARIANTS = {
    "sync": functools.partial(make_counting_envs, copy=False),
    "wrapped": lambda mode: RecordEpisodeStatistics(make_counting_envs(mode)),
    "native": NativeCountingEnvs,
}


def start_collector(env_factory, rollout_steps, num_envs=4):
    schedule = Schedule(rollout_steps, 0)
    collector = create_collector(env_factory, FirstLegalAgent(), schedule, num_envs, ())
    collector.start_collection(0)
    return collector


def collect_iterations(collector, indices):
    trajectories = [collector.collect_trajectory((), StepCounters(x, 0, 0)) for x in indices]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trajectories)


def assert_true_transitions(trajectory):
    """Checks each transition against the probe's rules, and that none is missing or repeated."""
    instance, episode, step = np.moveaxis(trajectory.observation.astype(int), -1, 0)
    is_done = step + 1 == probes.get_episode_length(instance, episode)
    expected_fields = {
        "next_observation": np.stack([instance, episode, step + 1], -1),
        "action": probes.get_legal_index(instance, step),
        "reward": probes.get_reward(instance, step),
        "terminated": is_done & (episode % 2 == 0),
        "truncated": is_done & (episode % 2 == 1),
        # The agent's carry counts the steps of an episode.
        "extras": step,
        "info": np.where(instance % 2, step + 1, np.nan)[..., None],
    }
    for name, expected in expected_fields.items():
        np.testing.assert_array_equal(getattr(trajectory, name), expected, name)
    next_masks = np.eye(3, dtype=bool)[probes.get_legal_index(instance, step + 1)]
    next_masks |= trajectory.terminated[..., None]
    np.testing.assert_array_equal(trajectory.next_action_mask, next_masks)
    continues = ~is_done[:-1]
    np.testing.assert_array_equal(
        trajectory.observation[1:][continues], trajectory.next_observation[:-1][continues]
    )
    assert not step[1:][~continues].any()
    for index in range(instance.shape[1]):
        started_episodes = np.sort(episode[(instance == index) & (step == 0)])
        np.testing.assert_array_equal(started_episodes, np.arange(len(started_episodes)))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("variant", VARIANTS)
def test_trajectories_contain_exactly_the_true_transitions(variant, mode):
    with EnvFactory(VARIANTS[variant](mode), {}, info_keys=["cost"]) as env_factory:
        collector = start_collector(env_factory, 5)
        trajectory = collect_iterations(collector, range(12))
    assert (collector.steps_per_iteration, trajectory.reward.shape) == (20, (60, 4))
    assert_true_transitions(trajectory)


def test_steps_collected_in_chunks_are_the_true_transitions():
    with EnvFactory(NativeCountingEnvs(NEXT_STEP, 7), {}, info_keys=["cost"]) as env_factory:
        assert_true_transitions(collect_iterations(start_collector(env_factory, 100, 7), range(3)))


# Forking after JAX has started is unsafe, and spawning imports Gymnasium in each process.
@pytest.mark.slow
def test_async_vector_env_gives_the_true_transitions():
    def make_envs():
        return make_counting_envs(NEXT_STEP, 2, AsyncVectorEnv, context="spawn")

    with EnvFactory(make_envs, {}, info_keys=["cost"]) as env_factory:
        assert_true_transitions(collect_iterations(start_collector(env_factory, 20, 2), [0]))


def test_queue_lag_does_not_accumulate_between_unequal_instances():
    """Instance 0 spends every second step on a reset, and instance 1 one in 41."""
    queue, periods, step_indices, lags = EpisodeQueue(2), np.array([2, 41]), itertools.count(), []

    def collect_step():
        phases = (next(step_indices) % periods)[None]
        is_done, is_valid = phases == periods - 2, phases < periods - 1
        fields = {"reward": is_valid, "terminated": is_done, "truncated": phases < 0}
        return Transition(**dict.fromkeys(Transition._fields) | fields)

    for _ in range(1000):
        assert queue.read_trajectory(1, collect_step).reward.all()
        lags.append(queue.lag)
    assert 8 < max(lags[500:]) <= max(lags[:500]) < 30


def test_endless_episode_is_truncated_when_the_queue_is_full(monkeypatch, caplog):
    monkeypatch.setattr("plywise.collectors.queued_collector.MAX_LAG_LIMIT", 16)
    envs = NativeCountingEnvs(NEXT_STEP, 2)
    envs.get_episode_length = lambda instance, episode: np.where(instance, 10**9, 1)
    with EnvFactory(envs, {}) as env_factory:
        collector = start_collector(env_factory, 20, 2)
        trajectory = collect_iterations(collector, [0])
        with pytest.raises(CollectionInterrupted) as interruption:
            collect_iterations(collector, [1])
        next_trajectory = collect_iterations(collector, [1])
    env_mask, observations, _, reason = interruption.value.truncated_episodes
    assert env_mask.tolist() == [False, True] and "lagged over 16 steps" in reason
    assert observations[1].tolist() == trajectory.next_observation[-1, 1].tolist() == [1, 0, 20]
    assert next_trajectory.observation[0, 1].tolist() == [1, 1, 0]
    assert not next_trajectory.extras[0].any()


@pytest.mark.parametrize("mode", [NEXT_STEP, AutoresetMode.DISABLED])
def test_sync_simulator_matches_single_environments_and_resumes_exactly(mode):
    def make_envs(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})

    with EnvFactory("CartPole-v1", {}) as env_factory:
        expected = collect_iterations(start_collector(env_factory, 19), range(2))
    with EnvFactory(make_envs, {}, simulator=True) as env_factory:
        collector = start_collector(env_factory, 19)
        collect_iterations(collector, [0])
        checkpoint = collector.get_state_dict()
        collect_iterations(collector, [1])
        assert collector.load_state_dict(0, checkpoint) is None
        trajectory = collect_iterations(collector, [1])
    assert len(set(checkpoint["collector/length"])) > 1
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y[19:]), trajectory, expected)


def test_resuming_a_native_vector_env_truncates_each_column_and_uses_a_new_seed():
    envs = gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")
    with EnvFactory(envs, {}) as env_factory:
        collector = start_collector(env_factory, 19)
        trajectory = collect_iterations(collector, [0])
        env_mask, observations, _, reason = collector.load_state_dict(0, collector.get_state_dict())
        next_trajectory = collect_iterations(collector, [1])
    np.testing.assert_array_equal(env_mask, ~trajectory.terminated[-1])
    np.testing.assert_array_equal(observations, trajectory.next_observation[-1])
    assert "cannot be replayed" in reason and not next_trajectory.extras[0].any()
    assert (next_trajectory.observation[0] != trajectory.observation[0]).all()
