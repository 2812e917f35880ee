"""Replay buffer storage, window sampling and prioritisation."""

import jax
import numpy as np
import pytest

from plywise.core.agent import Sampling
from plywise.core.errors import UsageError
from plywise.core.timestep import Transition
from plywise.replay.buffer import PRIORITY_EPSILON, ReplayBuffer
from plywise.replay.samplers import MAX_LINEAR_SEARCH_RINGS

KEY = jax.random.key(0)


def make_trajectory(step_ids, end_codes):
    """Returns transitions from observations `step_ids` to observations `step_ids + 0.5`.

    In `end_codes`, 1 means terminated and 2 means truncated.
    """
    step_ids, zero = np.float32(step_ids), np.zeros(np.shape(step_ids), np.int32)
    terminated, truncated = np.equal(end_codes, 1), np.equal(end_codes, 2)
    observations, next_observations = step_ids[..., None], step_ids[..., None] + 0.5
    mask = np.ones(observations.shape, bool)
    return Transition(
        observations,
        mask,
        zero,
        (),
        zero,
        -step_ids,
        terminated,
        truncated,
        next_observations,
        zero,
        mask,
    )


def make_compiled_buffer(example, frame_count=1, **sampling):
    buffer = ReplayBuffer(example, Sampling(**sampling), frame_count)
    buffer.add, buffer.sample = jax.jit(buffer.add), jax.jit(buffer.sample)
    return buffer, buffer.init()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_windows_match_a_list_based_reference(seed):
    generator, num_envs, capacity_per_env, window_length, history_length = (
        np.random.default_rng(seed),
        3,
        12,
        5,
        2,
    )
    sampling = {
        "replay_size": capacity_per_env * num_envs,
        "batch_size": 600,
        "priority_exponent": seed / 2,
    }
    example = make_trajectory(np.zeros((2, num_envs)), np.zeros((2, num_envs)))
    buffer, state = make_compiled_buffer(
        example, window=window_length, history=history_length, **sampling
    )
    columns = [[] for _ in range(num_envs)]
    for iteration in range(12):
        step_ids = np.arange(6).reshape(2, num_envs) + 6 * iteration + 1
        end_codes = generator.choice(3, step_ids.shape, p=[0.7, 0.15, 0.15])
        state = buffer.add(state, make_trajectory(step_ids, end_codes))
        for (step_index, env_index), step_id in np.ndenumerate(step_ids):
            columns[env_index].append(
                (step_id, "terminal" if end_codes[step_index, env_index] == 1 else "transition")
            )
            columns[env_index] += [(step_id + 0.5, "final")] * int(
                end_codes[step_index, env_index] == 2
            )

        expected = {}
        for column in (column[-capacity_per_env:] for column in columns):
            for start_index, (step_id, row_type) in enumerate(column):
                rows, step_count, first_index = (
                    column[start_index : start_index + window_length],
                    0,
                    start_index,
                )
                while rows[step_count][1] == "transition" and step_count + 1 < len(rows):
                    step_count += 1
                while (
                    first_index > max(0, start_index - history_length)
                    and column[first_index - 1][1] == "transition"
                ):
                    first_index -= 1
                is_terminal = rows[step_count][1] == "terminal"
                observations = [
                    row[0] for row in column[first_index : start_index + step_count + 1]
                ]
                # Prioritised replay never starts a window at a final observation.
                if not (seed and row_type == "final"):
                    expected[step_id] = (observations, step_count + is_terminal, is_terminal)

        windows, _ = jax.device_get(buffer.sample(state, jax.random.key(iteration)))
        step_ids = windows.rows.observation[..., 0]
        assert set(step_ids[:, history_length]) == set(expected)
        for observations, step_count, is_terminal, history_mask in zip(
            step_ids, *windows[1:4], strict=True
        ):
            valid_observations = [
                *observations[:history_length][history_mask],
                *observations[history_length : history_length + step_count + 1 - is_terminal],
            ]
            assert (valid_observations, step_count, is_terminal) == expected[
                observations[history_length]
            ]


def test_sampling_is_uniform_regardless_of_episode_length():
    transitions = make_trajectory(np.arange(8).reshape(4, 2), [[1, 0], [1, 0], [1, 0], [1, 1]])
    buffer, state = make_compiled_buffer(transitions, replay_size=100, batch_size=40_000, window=2)
    start_observations = buffer.sample(buffer.add(state, transitions), KEY)[0].rows.observation
    np.testing.assert_allclose(
        np.bincount(np.int32(start_observations[:, 0, 0])) / 40_000, 1 / 8, atol=0.01
    )


def test_truncate_stops_windows_at_the_episode_boundary():
    first_trajectory, second_trajectory = (
        make_trajectory([[1, 2]], [[0, 0]]),
        make_trajectory([[3, 4]], [[0, 0]]),
    )
    buffer, state = make_compiled_buffer(first_trajectory, replay_size=20, batch_size=100, window=3)
    truncation_arguments = np.array([True, False]), np.float32([[9], [9]]), np.ones((2, 1), bool)
    state = buffer.add(
        jax.jit(buffer.truncate)(buffer.add(state, first_trajectory), *truncation_arguments),
        second_trajectory,
    )
    windows, _ = jax.device_get(buffer.sample(state, KEY))
    pairs = windows.rows.observation[windows.steps > 0][:, :2, 0]
    assert {tuple(pair) for pair in pairs} == {(1, 9), (2, 4)}
    assert windows.steps.max() == 1


def test_frame_stack_with_overwritten_frames_has_no_valid_steps():
    def make_stacked_transition(step_index):
        transitions = make_trajectory([[step_index]], [[0]])
        return transitions._replace(
            observation=np.float32([[[step_index - 1, step_index]]]),
            next_observation=np.float32([[[step_index, step_index + 1]]]),
        )

    buffer, state = make_compiled_buffer(
        make_stacked_transition(1), frame_count=2, replay_size=4, batch_size=100, window=2
    )
    for step_index in range(1, 7):
        state = buffer.add(state, make_stacked_transition(step_index))
    windows, _ = jax.device_get(buffer.sample(state, KEY))
    stacks = windows.rows.observation[windows.steps > 0].reshape(-1, 4)
    assert {tuple(pair) for pair in stacks} == {(3, 4, 4, 5), (4, 5, 5, 6)}


@pytest.mark.slow
def test_errors_set_sampling_probabilities_and_importance_weights_cancel_them():
    transitions = make_trajectory([[1], [2], [3]], [[1], [1], [1]])
    exponents = {"priority_exponent": 0.5, "priority_correction": 1.0}
    buffer, state = make_compiled_buffer(
        transitions, replay_size=8, batch_size=30_000, window=2, **exponents
    )
    state = buffer.add(state, transitions)
    windows, indices = buffer.sample(state, KEY)
    errors = windows.rows.observation[:, 0, 0] ** 2 - PRIORITY_EPSILON
    windows, indices = buffer.sample(
        jax.jit(buffer.write_back)(state, indices, windows, errors), KEY
    )
    np.testing.assert_allclose(np.bincount(indices) / 30_000, [1 / 6, 2 / 6, 3 / 6], atol=0.01)
    np.testing.assert_allclose(np.bincount(indices, windows.weight) / 30_000, 1 / 3, atol=0.01)


def test_write_back_replaces_extras_of_the_first_windows_only():
    transitions = make_trajectory([[1], [2], [3], [4]], [[1]] * 4)._replace(
        extras=np.zeros((4, 1), np.float32)
    )
    buffer, state = make_compiled_buffer(transitions, replay_size=8, batch_size=6, window=2)
    state = buffer.add(state, transitions)
    windows, indices = buffer.sample(state, KEY)
    new_extras = 10 * windows.rows.observation[:2, 0, 0]
    state, sampled_records = (
        jax.jit(buffer.write_back)(state, indices, windows, None, new_extras),
        set(),
    )
    for seed in range(5):
        rows = jax.tree.map(lambda x: x[:, 0], buffer.sample(state, jax.random.key(seed))[0].rows)
        sampled_records |= set(
            zip(
                *(x.ravel().tolist() for x in (rows.observation, rows.extras, rows.reward)),
                strict=True,
            )
        )
    assert sampled_records == {
        (n, 10 * n * (10 * n in new_extras.tolist()), -n) for n in (1, 2, 3, 4)
    }


@pytest.mark.parametrize("num_envs", [MAX_LINEAR_SEARCH_RINGS, MAX_LINEAR_SEARCH_RINGS + 1])
@pytest.mark.slow
def test_linear_and_binary_search_draw_the_same_rows_from_unequal_rings(num_envs):
    step_ids = np.arange(3 * num_envs).reshape(num_envs, 3).T
    valid_mask = np.arange(3)[:, None] < np.arange(num_envs)[None] % 4
    transitions = make_trajectory(step_ids, np.zeros_like(step_ids))
    buffer, state = make_compiled_buffer(transitions, replay_size=300, batch_size=500, window=2)
    windows, _ = buffer.sample(buffer.add(state, transitions, valid_mask), KEY)
    stored_ids = np.sort(step_ids[valid_mask])
    expected = stored_ids[jax.random.randint(KEY, (500,), 0, len(stored_ids))]
    np.testing.assert_array_equal(windows.rows.observation[:, 0, 0], expected)


@pytest.mark.parametrize("priority_exponent", [0.0, 0.5])
def test_arrays_omit_unfilled_slots_and_restore_the_state(priority_exponent):
    transitions = make_trajectory([[1, 2]], [[0, 2]])
    buffer, state = make_compiled_buffer(
        transitions, replay_size=20, batch_size=1, window=2, priority_exponent=priority_exponent
    )
    state = buffer.add(state, transitions)
    arrays = buffer.to_arrays(state)
    expected_names = {"observations", "packed_fields", "head", "size"}
    expected_names |= {
        f"layout/{name}" for name in ("action", "reward", "terminated", "final", "action_mask")
    }
    if priority_exponent:
        expected_names |= {"priorities/levels/0", "priorities/max_priority"}
    assert set(arrays) == {f"replay/{name}" for name in expected_names}
    assert arrays["replay/observations"].ravel().tolist() == [1, 2, 0, 2.5]
    jax.tree.map(np.testing.assert_array_equal, buffer.from_arrays(arrays), state)
    reward_name, terminated_name = "replay/layout/reward", "replay/layout/terminated"
    with pytest.raises(UsageError, match="replay/layout/reward has the columns"):
        buffer.from_arrays(
            arrays | {reward_name: arrays[terminated_name], terminated_name: arrays[reward_name]}
        )


@pytest.mark.parametrize("recency_rows", [20, 400])
def test_age_weighted_sampling_matches_its_weights_in_rings_of_unequal_size(recency_rows):
    step_ids = np.arange(1, 41).reshape(20, 2)
    trajectory = make_trajectory(step_ids, np.zeros_like(step_ids))
    sampling = {"replay_size": 32, "batch_size": 200_000, "window": 1}
    buffer, state = make_compiled_buffer(trajectory, recency_rows=recency_rows, **sampling)
    valid_mask = (step_ids % 2 == 1) | (step_ids <= 12)
    for rows in (slice(10), slice(10, 20)):
        state = buffer.add(
            state, *jax.tree.map(lambda x, rows=rows: x[rows], (trajectory, valid_mask))
        )
    counts = np.bincount(
        np.int32(buffer.sample(state, KEY)[0].rows.observation).ravel(), minlength=41
    )
    # The first ring has wrapped and holds 16 rows, and the second holds 6.
    ages = {39 - 2 * age: age for age in range(16)} | {12 - 2 * age: age for age in range(6)}
    weights = np.zeros(41)
    for step_id, age in ages.items():
        weights[step_id] = max(0.1, 1 - (age + 0.5) / (recency_rows / 2))
    np.testing.assert_allclose(counts / counts.sum(), weights / weights.sum(), rtol=0.08)
