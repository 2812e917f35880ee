"""MuZero's unrolled reward, value and policy targets against hand-computed values."""

import jax
import jax.numpy as jnp
import pytest
from muzero_windows import make_window

from plywise.agents.tree_search.targets import make_targets


def compute_targets(windows, discount=0.5, use_search_values=True, stop_at_random_action=False):
    """Unrolls 3 steps with 2-step returns. The network's value of observation i is 1000 i."""
    actual = make_targets(
        windows,
        lambda observation: 1000 * observation[:, 0],
        jnp.full((1, 3), 7),
        td_steps=2,
        discount=discount,
        use_search_values=use_search_values,
        truncate_at_random_actions=stop_at_random_action,
    )
    return jax.tree.map(lambda leaf: leaf[0].tolist(), actual)


@pytest.mark.slow
def test_rewards_align_with_their_actions():
    actual = compute_targets(make_window())
    assert (actual.action, actual.reward) == ([0, 1, 0], [1, 2, 4])
    assert actual.value == [1 + 1 + 50, 2 + 2 + 75, 4 + 4 + 100, 8 + 8 + 125]
    assert [policy[0] for policy in actual.policy] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert all(actual.reward_mask + actual.value_mask + actual.policy_mask)


def test_network_values_bootstrap_from_the_same_steps():
    assert compute_targets(make_window(), use_search_values=False).value == [502, 754, 1008, 1266]


def test_two_player_returns_alternate_signs():
    assert compute_targets(make_window(), discount=-1).value == [1 - 2 + 200, 2 - 4 + 300, 396, 492]


@pytest.mark.parametrize("use_search_values", [True, False])
def test_termination_is_absorbing(use_search_values):
    actual = compute_targets(make_window(2, "terminated"), use_search_values=use_search_values)
    assert (actual.action, actual.reward, actual.value) == ([0, 1, 7], [1, 2, 0], [2, 2, 0, 0])
    assert all(actual.reward_mask + actual.value_mask)
    assert actual.policy_mask == [True, True, False, False]


@pytest.mark.parametrize("use_search_values", [True, False])
def test_truncation_bootstraps_from_the_final_observation_and_masks_later_steps(use_search_values):
    actual = compute_targets(make_window(2, "truncated"), use_search_values=use_search_values)
    assert actual.value[:3] == [1 + 1 + 500, 2 + 1000, 2000]
    assert actual.value_mask == [True, True, True, False]
    assert actual.reward_mask == [True, True, False]
    assert actual.policy_mask == [True, True, False, False]


def test_window_without_transitions_masks_every_target():
    actual = compute_targets(make_window(0, "truncated"))
    assert not any(actual.reward_mask + actual.value_mask + actual.policy_mask)


def test_return_bootstraps_from_the_search_value_before_a_random_action():
    windows = make_window(random_action_steps=[2])
    actual = compute_targets(windows, use_search_values=False, stop_at_random_action=True)
    # Row 0 bootstraps at row 2 regardless. Row 3 follows the random action.
    assert actual.value == [1 + 1 + 500, 2 + 0.5 * 200, 200, 8 + 8 + 1250]
    assert compute_targets(windows, use_search_values=False).value == [502, 754, 1008, 1266]
