"""Life loss and unseeded resets in Atari environments."""

import jax
import numpy as np
import pytest
from collection_helpers import FirstLegalAgent

import plywise
from plywise import UsageError
from plywise.collectors.base import StepCounters
from plywise.collectors.factory import create_collector
from plywise.core.agent import Schedule
from plywise.envs.factory import EnvFactory

ale_py = pytest.importorskip("ale_py")

ENV_ID = "ALE/Breakout-v5"
FIRE = 1
"""Launches each ball and never moves the paddle, so a life lasts about 25 steps."""


class FiringAgent(FirstLegalAgent):
    def act(self, *arguments, explore):
        decision = super().act(*arguments, explore=explore)
        return decision._replace(action=decision.action + FIRE)


def make_collector(envs, step_count, num_envs=1):
    return create_collector(envs, FiringAgent(), Schedule(step_count, 0), num_envs, ())


def test_life_loss_terminates_a_training_episode_and_the_game_continues():
    with EnvFactory(ENV_ID, {"life_loss_info": True}, info_keys=["lives"]) as envs:
        collector = make_collector(envs, 170)
        collector.start_collection(0)
        transitions = collector.collect_trajectory((), StepCounters(0, 0, 0))
    terminal_indices = np.flatnonzero(transitions.terminated[:, 0])
    assert transitions.info[terminal_indices[:6], 0, 0].tolist() == [4, 3, 2, 1, 0, 4]
    assert (
        transitions.observation[terminal_indices[:4] + 1]
        == transitions.next_observation[terminal_indices[:4]]
    ).all()
    # `extras` is the agent's carry, which counts the steps of an episode.
    assert not transitions.extras[terminal_indices[:5] + 1].any()


def test_evaluation_runs_complete_games_despite_life_loss_info():
    default_result, life_loss_result = (
        plywise.evaluate(lambda observation: FIRE, ENV_ID, episodes=1, env_kwargs=kwargs)
        for kwargs in ({}, {"life_loss_info": True})
    )
    assert life_loss_result.lengths == default_result.lengths and default_result.lengths[0] > 100


def test_life_loss_info_in_a_factory_is_rejected():
    def evaluate_atari_env(**kwargs):
        def make_env():
            return ale_py.AtariVectorEnv("breakout", 1, **kwargs)

        return plywise.evaluate(lambda observation: FIRE, make_env, episodes=1)

    with pytest.raises(UsageError, match="name the game by its id"):
        evaluate_atari_env(life_loss_info=True)
    assert evaluate_atari_env(episodic_life=True).lengths[0] < 40


@pytest.mark.parametrize("stops_between_episodes", [False, True])
@pytest.mark.slow
def test_resume_replays_life_losses_and_unseeded_resets(stops_between_episodes, monkeypatch):
    monkeypatch.setattr("plywise.collectors.atari_action_log.SEED_INTERVAL", 100)
    # Without no-ops, every game is truncated after 40 steps, with one life lost.
    kwargs = {"life_loss_info": True, "max_num_frames_per_episode": 160, "noop_max": 0}
    step_count = 80 if stops_between_episodes else 70
    with EnvFactory(ENV_ID, kwargs) as envs:
        collector = make_collector(envs, step_count)
        collector.start_collection(0)
        collector.collect_trajectory((), StepCounters(0, 0, 0))
        checkpoint = collector.get_state_dict()
        expected = collector.collect_trajectory((), StepCounters(0, 0, 0))
        final_checkpoint = collector.get_state_dict()

        assert collector.load_state_dict(0, checkpoint) is None
        jax.tree.map(
            np.testing.assert_array_equal,
            collector.collect_trajectory((), StepCounters(0, 0, 0)),
            expected,
        )

    assert (checkpoint["collector/length"][0] == 0) == stops_between_episodes
    assert checkpoint["collector/episode"][0] == 0
    assert len(checkpoint["collector/actions"]) == step_count
    # The first game to begin after step 100 begins at step 120, and is seeded.
    assert final_checkpoint["collector/episode"][0] == 1
    assert len(final_checkpoint["collector/actions"]) == 2 * step_count - 120


@pytest.mark.slow
def test_one_native_vector_equals_separate_games_and_resumes_exactly(monkeypatch):
    monkeypatch.setattr("plywise.collectors.atari_action_log.SEED_INTERVAL", 1)
    kwargs = {"episodic_life": True, "frameskip": 6}

    def make_game(**kwargs):
        return ale_py.AtariVectorEnv("breakout", 1, repeat_action_probability=0.25, **kwargs)

    with EnvFactory(make_game, kwargs) as envs:
        collector = make_collector(envs, 44, 2)
        collector.start_collection(0)
        expected = collector.collect_trajectory((), StepCounters(0, 0, 0))
    with EnvFactory(ENV_ID, kwargs) as envs:
        collector = make_collector(envs, 22, 2)
        collector.start_collection(0)
        collector.collect_trajectory((), StepCounters(0, 0, 0))
        checkpoint = collector.get_state_dict()
        assert collector.load_state_dict(0, checkpoint) is None
        trajectory = collector.collect_trajectory((), StepCounters(1, 0, 0))
    assert len(set(checkpoint["collector/action_count"])) == 2
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y[22:]), trajectory, expected)
