"""Transitions from the host and JAX collectors: resets, seeds and action masks."""

import gymnasium
import numpy as np
import pytest
from collection_helpers import collect_transitions
from gymnasium import spaces
from probe_envs import SMALL_MUZERO, CounterEnv, PgxNim, RandomWalkEnv

import plywise
from plywise import RunError


@pytest.mark.parametrize("end_type", ["truncated", "terminated", "both"])
def test_final_observations_are_preserved_when_the_environment_reuses_its_array(end_type):
    transitions = collect_transitions(CounterEnv, 5, length=3, end_type=end_type)
    assert (
        transitions.observation.ravel().tolist()
        == transitions.extras.ravel().tolist()
        == [0, 1, 2, 0, 1]
    )
    assert transitions.next_observation.ravel().tolist() == [1, 2, 3, 1, 2]
    assert transitions.truncated.ravel().tolist() == [0, 0, end_type == "truncated", 0, 0]
    assert transitions.terminated.ravel().tolist() == [0, 0, end_type != "truncated", 0, 0]


def test_jax_game_auto_resets_and_rewards_the_acting_player():
    transitions = collect_transitions(PgxNim, 5, num_envs=16, stones=3)
    assert set(transitions.player[0]) == {0, 1}
    for env_index in range(16):
        assert transitions.observation[:, env_index].argmax(-1).tolist() == [3, 2, 1, 3, 2]
        assert transitions.next_observation[:, env_index].argmax(-1).tolist() == [2, 1, 0, 2, 1]
        assert (
            transitions.reward[:, env_index].tolist()
            == transitions.terminated[:, env_index].tolist()
            == [0, 0, 1, 0, 0]
        )
        assert transitions.extras[:, env_index].tolist() == [0, 1, 2, 0, 1]


@pytest.mark.slow
def test_repeated_turn_missed_by_property_detection_fails_the_run(monkeypatch):
    monkeypatch.setattr(
        "plywise.envs.games.property_detection.detect_game_properties", lambda env: env.spec
    )
    with pytest.raises(RunError, match="moved twice in a row at step"):
        plywise.train("muzero", lambda: PgxNim(extra_turn_after_two=True), **SMALL_MUZERO)


def test_adjacent_seeds_share_no_episode():
    initial_observations = [
        collect_transitions(RandomWalkEnv, 1, num_envs=4, seed=seed).observation[0, :, 0]
        for seed in (0, 1)
    ]
    assert len(set(np.concatenate(initial_observations))) == 8


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_action_masks_are_read_from_each_source_and_kept_at_truncation(source):
    class MaskSourceWrapper(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(RandomWalkEnv())
            if source == "observation":
                self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))
            if source == "method":
                self.env.action_masks = lambda: self.env.mask.tolist()

        def reset(self, **kwargs):
            return self.relocate_mask(*self.env.reset(**kwargs))

        def step(self, action):
            return self.relocate_mask(*self.env.step(action))

        def relocate_mask(self, observation, *other_values):
            *other_values, info = other_values
            returned_observation = info if source == "observation" else observation
            return returned_observation, *other_values, info if source == "info" else {}

    transitions = collect_transitions(MaskSourceWrapper, 8)
    assert transitions.action_mask[:, 0, 1].tolist() == [0, 1, 0, 1, 0, 1, 0, 0]
    assert (transitions.truncated[6, 0], transitions.next_action_mask[6, 0].tolist()) == (
        True,
        [1, 1, 0],
    )


def test_out_of_bounds_observation_is_reported_once_and_not_clipped(caplog):
    class NarrowBoundsEnv(CounterEnv):
        observation_space = spaces.Box(0, 2, (1,))

    assert collect_transitions(NarrowBoundsEnv, 5).next_observation.max() == 5
    message = "observation contains 3 at index 0, outside its bounds 0 to 2"
    assert caplog.text.count(message) == 1


def test_action_mask_returned_only_by_reset_warns():
    class ResetOnlyMaskEnv(CounterEnv):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": [0, 1]}

    with pytest.warns(UserWarning, match="at some steps and none at others"):
        assert collect_transitions(ResetOnlyMaskEnv, 2).action.ravel().tolist() == [1, 0]
