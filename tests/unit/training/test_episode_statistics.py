"""Returns and lengths of training episodes."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces

from plywise.core.spec import Spec
from plywise.training.monitoring.episode_statistics import EpisodeTracker
from plywise.training.monitoring.episode_summary import (
    EpisodeProgress,
    StepOutcomes,
    summarise_iterations,
)

SPACE = spaces.Discrete(2)
GAME_SPEC = Spec(observation_space=SPACE, action_space=SPACE, players=2)


def add_steps(tracker, outcomes, transition_counts, versions):
    episodes = summarise_iterations(GAME_SPEC, tracker.get_progress(), outcomes, len(versions))
    tracker.add_iterations(*episodes, transition_counts, versions)


def test_episode_statistics_match_hand_computed_values():
    tracker = EpisodeTracker(num_envs=1, replay_size=3)

    def add_step(steps, version, player, reward, done):
        add_steps(
            tracker,
            StepOutcomes(*map(np.array, ([[player]], [[reward]], [[done]]))),
            [steps],
            [version],
        )

    # Player 1 moves first and loses; then player 0 moves first and gets a reward of 3.
    add_step(1, 0, 1, 0.0, False)
    add_step(2, 0, 0, 1.0, True)
    assert tracker.pop_metrics(behaviour_version=0)["network_versions"] == []
    add_step(3, 0, 0, 3.0, True)
    add_step(4, 1, 0, 0.0, False)
    add_step(5, 1, 1, 0.0, False)
    assert tracker.pop_metrics(behaviour_version=1) == {
        "network_versions": [{"version": 0, "games": 2, "mean_return": 1.0}],
        "replay/total_games": 2,
    } | {
        f"{group}/{name}": value
        for group in ("train", "replay")
        for name, value in {"games": 1, "mean_return": 3, "mean_length": 1}.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_episode_statistics_do_not_depend_on_how_steps_are_grouped(seed):
    generator, shape = np.random.default_rng(seed), (24, 3)
    info = np.where(generator.random((*shape, 1)) < 0.5, generator.normal(size=(*shape, 1)), np.nan)
    done = generator.random(shape) < 0.2
    outcomes = StepOutcomes(
        generator.integers(2, size=shape), generator.normal(size=shape), done, info
    )

    def compute_statistics(chunk_size):
        tracker, iterations = EpisodeTracker(3, 30, ["cost"]), np.arange(12)
        for start_index in range(0, 12, chunk_size):
            chunk = StepOutcomes(
                *(x[2 * start_index : 2 * (start_index + chunk_size)] for x in outcomes[:4])
            )
            chunk_iterations = iterations[start_index : start_index + chunk_size]
            add_steps(tracker, chunk, 6 * (chunk_iterations + 1), chunk_iterations // 2)
        return tracker.pop_metrics(None)

    assert compute_statistics(1) == compute_statistics(5) == compute_statistics(12)
    assert compute_statistics(1)["train/games"] == done.sum()
    assert compute_statistics(1)["info/cost"] == pytest.approx(np.nanmean(info))
    assert compute_statistics(1)["final_info/cost"] == pytest.approx(np.nanmean(info[done]))


@pytest.mark.parametrize("is_traced", [False, True])
def test_summaries_match_a_loop_over_steps(is_traced):
    generator, shape = np.random.default_rng(0), (6, 4, 5)
    player, done = generator.integers(2, size=shape, dtype=np.int32), generator.random(shape) < 0.25
    reward = generator.integers(-9, 9, size=shape).astype(np.float32)
    summarise = functools.partial(summarise_iterations, GAME_SPEC, envs_per_worker=(2, 3))
    summarise = jax.jit(summarise) if is_traced else summarise
    progress = EpisodeProgress(np.zeros((5, 3), np.float32), np.zeros(5, np.int32))
    episodes = [[] for _ in range(5)]
    for outcomes in map(StepOutcomes, player, reward, done, strict=True):
        expected = np.zeros((2, 3))
        for index in np.ndindex(4, 5):
            (steps := episodes[index[1]]).append((outcomes.player[index], outcomes.reward[index]))
            if outcomes.done[index]:
                episode_return = sum(x if mover == steps[0][0] else -x for mover, x in steps)
                expected[int(index[1] >= 2)] += 1, episode_return, len(steps)
                steps.clear()
        progress, summary = summarise(progress, outcomes)
        assert summary.totals[0].tolist() == expected.tolist()


@pytest.mark.parametrize("is_traced", [False, True])
def test_agent_and_info_summaries_match_hand_computed_values(is_traced):
    space = spaces.Tuple([SPACE] * 2)
    spec = Spec(observation_space=space, action_space=space, agents=("red", "blue"))
    summarise = functools.partial(summarise_iterations, spec)
    # One instance, whose first episode ends at the second of three zero-sum steps.
    outcomes = StepOutcomes(
        player=np.zeros((3, 1), np.int32),
        reward=np.zeros((3, 1), np.float32),
        done=np.array([[False], [True], [False]]),
        info=np.float32([np.nan, 5, 7]).reshape(3, 1, 1),
        agent_rewards=np.float32([[[1, -1]], [[2, -2]], [[4, -4]]]),
    )
    progress = EpisodeProgress(np.float32([[0, 0, 10, 8, -8]]), np.zeros(1, np.int32))
    progress, summary = (jax.jit(summarise) if is_traced else summarise)(progress, outcomes)
    assert summary.totals.tolist() == [[[1, 0, 12, 11, -11]]]
    assert progress.totals.tolist() == [[0, 0, 1, 4, -4]]
    assert summary.info[0, ..., 0].tolist() == [[12, 2], [5, 1]]
    assert summary.reward_flags.tolist() == [[True, False, True]]
