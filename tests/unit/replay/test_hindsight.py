"""Goal relabelling and demonstration batches, against a list-based reference."""

import collections
from typing import NamedTuple

import jax
import numpy as np
import pytest
from gymnasium import spaces

from plywise.core.agent import Sampling
from plywise.core.goal_codec import GoalCodec
from plywise.core.goal_functions import GoalOutcomes
from plywise.core.observation_codec import ObservationCodec
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.hindsight import relabel_outcomes

SCALAR = spaces.Box(-np.inf, np.inf, (1,))
CODEC = GoalCodec(ObservationCodec(spaces.Dict(achieved_goal=SCALAR, desired_goal=SCALAR)))
NUM_ENVS, RING_CAPACITY, ROLLOUT_STEPS = 2, 11, 3


def compute_reward(achieved_goal, desired_goal):
    return 1000 * achieved_goal + desired_goal


def compute_terminated(achieved_goal, desired_goal):
    """Is true for some pairs that are equal, and for some that are not."""
    return (2 * achieved_goal + desired_goal) % 5 == 0


class Row(NamedTuple):
    achieved_goal: int
    """Unique among all rows."""
    desired_goal: int
    reward: int = 0
    terminated: bool = False
    is_final: bool = False


class RandomEpisodes:
    """Generates one instance's transitions, and lists the rows that a buffer should store."""

    def __init__(self, generator, first_id):
        self._generator, self._id, self._goal, self.rows = generator, first_id, -1, []

    def make_transition(self, is_last=False):
        observation, next_observation = (self._id, self._goal), (self._id + 1, self._goal)
        is_failure, is_time_limit = self._generator.random(2) < 0.1
        terminated = compute_terminated(*next_observation) or is_failure
        truncated, reward = (is_time_limit or is_last) and not terminated, -self._id
        self.rows.append(Row(*observation, reward, terminated))
        self._id += 1
        if terminated or truncated:
            self.rows.append(Row(*next_observation, is_final=True))
            self._id, self._goal = self._id + 1, -int(self._generator.integers(1, 9))
        observation, next_observation = np.float32([observation, next_observation])
        mask, zero = np.ones(1, bool), np.int32(0)
        outcome = np.float32(reward), np.bool_(terminated), np.bool_(truncated)
        return Transition(observation, mask, zero, (), zero, *outcome, next_observation, zero, mask)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def list_expected_windows(rows, n_step, history):
    """Yields each possible (history, observations, rewards, terminal), with the real goal first."""
    for start, row in enumerate(rows):
        first = last = start
        while first > max(0, start - history) and not rows[first - 1].is_final:
            first -= 1
        while last + 1 < len(rows) and not rows[last].is_final:
            last += 1
        for goal_index in (None, *range(start + 1, last + 1)) if last > start else ():
            goal = row.desired_goal if goal_index is None else rows[goal_index].achieved_goal
            rewards, terminal = [], False
            for index in range(start, min(start + n_step, goal_index or last)):
                achieved_goal = rows[index + 1].achieved_goal
                reward, terminal = rows[index].reward, rows[index].terminated
                if goal_index:
                    reward = compute_reward(achieved_goal, goal)
                    terminal &= not compute_terminated(achieved_goal, row.desired_goal)
                    terminal |= compute_terminated(achieved_goal, goal)
                rewards.append(reward)
                if terminal:
                    break
            observations = [(x.achieved_goal, goal) for x in rows[first : start + len(rewards) + 1]]
            yield start - first, tuple(observations), tuple(rewards), terminal


def list_actual_windows(windows, n_step, history):
    rows = windows.rows
    for index in np.flatnonzero(windows.steps):
        steps, history_count = min(windows.steps[index], n_step), windows.same_episode[index].sum()
        observations = rows.observation[index, history - history_count : history + steps + 1]
        rewards, terminated = (x[index, history:][:steps] for x in (rows.reward, rows.terminated))
        assert not terminated[:-1].any()
        assert windows.steps[index] > n_step or windows.terminal[index] == terminated[-1]
        yield history_count, tuple(map(tuple, observations)), tuple(rewards), terminated[-1]


def compile_sample(buffer):
    @jax.jit
    def sample(state, key):
        windows, slots = buffer.sample(state, key)
        goals = windows.goal_query.goal_pairs[..., 0, 0], windows.goal_query.goal_pairs[..., 1, 0]
        outcomes = GoalOutcomes(compute_reward(*goals), compute_terminated(*goals))
        return relabel_outcomes(windows, outcomes), slots

    return sample


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_step", "history", "sampling"),
    [
        (3, 2, {"priority_exponent": 0.5, "demonstration_fraction": 0.25}),
        (1, 0, {"recency_rows": 30}),
    ],
)
def test_windows_match_a_list_based_reference(n_step, history, sampling):
    generator, batch_size = np.random.default_rng(n_step), 8000
    demonstration_count = int(batch_size * sampling.get("demonstration_fraction", 0))
    expert = RandomEpisodes(generator, 900)
    dataset = stack_trees([stack_trees([expert.make_transition(x == 8)]) for x in range(9)])
    instances = [RandomEpisodes(generator, 1 + 400 * index) for index in range(NUM_ENVS)]
    replay_size = NUM_ENVS * RING_CAPACITY + len(expert.rows) * bool(demonstration_count)
    sampling = Sampling(
        replay_size, batch_size, n_step + 1, history, hindsight_fraction=0.8, **sampling
    )
    template = jax.tree.map(lambda x: x[:ROLLOUT_STEPS].repeat(NUM_ENVS, 1), dataset)
    buffer = ReplayBuffer(template, sampling, goal_codec=CODEC)
    add, sample, write_back = (
        jax.jit(buffer.add),
        compile_sample(buffer),
        jax.jit(buffer.write_back),
    )
    state = jax.jit(buffer.init)()
    if demonstration_count:
        state = jax.jit(buffer.add_demonstrations)(state, dataset)
    online_count = batch_size - demonstration_count
    for iteration in range(24):
        steps = [[x.make_transition() for x in instances] for _ in range(ROLLOUT_STEPS)]
        state = add(state, stack_trees(list(map(stack_trees, steps))))
        if iteration in (1, 9):
            state = buffer.from_arrays(buffer.to_arrays(state))
        if iteration % 3:
            continue
        windows, slots = sample(state, jax.random.key(iteration))
        state = write_back(state, slots, windows, np.ones(batch_size, np.float32))
        sources = [(slice(online_count), [x.rows[-RING_CAPACITY:] for x in instances])]
        sources += [(slice(online_count, None), [expert.rows])] * bool(demonstration_count)
        for batch_slice, rings in sources:
            part = jax.tree.map(lambda x, index=batch_slice: np.asarray(x)[index], windows)
            expected = {x for rows in rings for x in list_expected_windows(rows, n_step, history)}
            assert set(list_actual_windows(part, n_step, history)) == expected


@pytest.mark.slow
def test_goals_are_uniform_over_the_future_at_the_requested_fraction():
    observations = np.float32([[[index, -1]] for index in range(5)])
    flags, zeros = np.zeros((4, 1), bool), np.zeros((4, 1), np.float32)
    trajectory = Transition(
        observations[:-1],
        flags[..., None],
        *(zeros, (), zeros, zeros),
        terminated=flags,
        truncated=np.arange(4)[:, None] == 3,
        next_observation=observations[1:],
        next_player=zeros,
        next_action_mask=flags[..., None],
    )
    buffer = ReplayBuffer(trajectory, Sampling(9, 50_000, 2, hindsight_fraction=0.6), 1, CODEC)
    sample = jax.jit(lambda key: buffer.sample(buffer.add(buffer.init(), trajectory), key)[0])
    first_rows = np.asarray(sample(jax.random.key(0)).rows.observation)[:, 0]
    counts = collections.Counter(first_rows[first_rows[:, 0] == 1, 1].tolist())
    fractions = {goal: count / counts.total() for goal, count in counts.items()}
    assert fractions == pytest.approx({-1: 0.4, 2: 0.2, 3: 0.2, 4: 0.2}, abs=0.02)
