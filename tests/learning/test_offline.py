"""Offline training on probe datasets with known answers."""

import numpy as np
import pytest
from offline_datasets import make_dataset, record_chain

import plywise

SMALL_OPTIONS = {"hidden_sizes": [16], "batch_size": 64, "learning_rate": 0.01}
START, OTHER_START, MIDDLE = np.eye(3, dtype=np.float32)

pytestmark = pytest.mark.usefixtures("_optimize_run_time")


def make_stitching_dataset(first_action, second_action):
    """From START, the second action ends with 0.5, and the first leads to MIDDLE.

    There the first action pays 1, but only episodes from OTHER_START take it. Each logged episode
    through START and MIDDLE pays 0, and in both states the second action is the more frequent.
    """
    short_episode = [(START, second_action, 0.5, START, True, False)]
    failed_episode, successful_episode = (
        [
            (start, first_action, 0.0, MIDDLE, False, False),
            (MIDDLE, action, reward, start, True, False),
        ]
        for start, action, reward in ((START, second_action, 0.0), (OTHER_START, first_action, 1.0))
    )
    return make_dataset(5 * short_episode + 3 * failed_episode + 2 * successful_episode)


@pytest.mark.parametrize(
    ("algorithm", "actions", "options", "expected_index"),
    [
        ("bc", (0, 1), {"num_actions": 2}, 1),
        ("iql", (0, 1), {"num_actions": 2, "expectile": 0.9}, 0),
        ("td3-bc", ([-1.0], [1.0]), {"action_low": -1, "action_high": 1}, 0),
    ],
)
def test_only_value_learning_stitches_episodes(algorithm, actions, options, expected_index):
    data, options = make_stitching_dataset(*actions), options | SMALL_OPTIONS
    run = plywise.train(
        algorithm, data=data, updates=1000, holdout_fraction=0, fqe_updates=0, **options
    )
    for observation in (START, MIDDLE):
        assert run.policy.act(observation) == pytest.approx(actions[expected_index], abs=0.3)


@pytest.mark.parametrize("discount", [0.9, 1.0])
def test_fitted_q_evaluation_matches_the_exact_return_within_the_time_limit(discount):
    data = record_chain(episode_count=100, time_limit=5)
    options = SMALL_OPTIONS | {"updates": 200, "fqe_updates": 1000, "discount": discount}
    row = plywise.train("bc", data=data, num_actions=2, **options).history[-1]
    # The greedy policy always moves up. Without the time limit, it would score 17.1 at 0.9.
    discounts = discount ** np.arange(5)
    assert row["fqe/discounted_return"] == pytest.approx(discounts @ [0, 1, 2, 2, 2], rel=0.03)
    logged_return = data["rewards"].reshape(100, 5).mean(0) @ discounts
    assert row["data/discounted_return"] == pytest.approx(logged_return)
    assert row["holdout/action_accuracy"] == pytest.approx(0.7, abs=0.15)
