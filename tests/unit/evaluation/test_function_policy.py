"""Evaluation of a plain function as a policy."""

import pytest
from probe_envs import RandomWalkEnv

import plywise
from plywise import UsageError


def test_function_policy_is_evaluated_on_seeded_episodes_with_raw_observations():
    instances = []

    def select_action(observation, action_mask):
        return int(observation[0] < 0 and action_mask[1])

    result = plywise.evaluate(
        select_action,
        lambda: instances.append(RandomWalkEnv()) or instances[-1],
        episodes=4,
        seed=5,
    )
    for seed, expected in zip(instances[0].seeds, result.returns, strict=True):
        env, episode_return, done_flags = RandomWalkEnv(), 0, []
        observation, info = env.reset(seed=seed)
        while not any(done_flags):
            observation, reward, *done_flags, info = env.step(
                select_action(observation, info["action_mask"])
            )
            episode_return += reward
        assert episode_return == pytest.approx(expected)
    for invalid_action, message in [(1, "illegal action 1"), (3, "outside its space")]:
        with pytest.raises(UsageError, match=message):
            plywise.evaluate(lambda _, invalid_action=invalid_action: invalid_action, RandomWalkEnv)
    lengths = plywise.evaluate(lambda _: [0.0], "Pendulum-v1", episodes=1).lengths
    assert lengths == [200]


def test_function_policy_plays_a_board_game_as_both_players():
    def select_first_legal_action(board, action_mask):
        assert board.shape == (3, 3, 2) and (board.sum(-1).ravel() != action_mask).all()
        return action_mask.argmax()

    results_by_order = plywise.evaluate(
        select_first_legal_action, "pgx/tic_tac_toe", episodes=10
    ).seats
    assert [sum(counts) for counts in results_by_order.values()] == [5, 5]
