"""Finding, calling and verifying the goal methods of an environment."""

import contextlib
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from goal_envs import BitFlipEnv, JaxBitFlipEnv, make_goal_space
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TransformReward

from plywise import UsageError
from plywise.core.agent import Sampling
from plywise.core.goal_codec import ACHIEVED_GOAL, DESIRED_GOAL, GoalCodec
from plywise.core.goal_functions import GoalOutcomes, GoalQuery
from plywise.core.observation_codec import ObservationCodec
from plywise.core.timestep import Transition
from plywise.envs.factory import EnvFactory
from plywise.envs.goal_methods import find_goal_methods
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.goal_termination import RewardMaxima
from plywise.training.goal_relabeller import GoalRelabeller, is_goal_conditioned

POINT = spaces.Box(-9, 9, (2,), np.float64)


def compute_distance(achieved_goal, desired_goal, info):
    return np.linalg.norm(achieved_goal - desired_goal, axis=-1)


def compute_sparse_reward(achieved_goal, desired_goal, info):
    return (compute_distance(achieved_goal, desired_goal, info) <= 0.1) - 1.0


def make_env(space=None, **methods):
    env = gymnasium.Env()
    vars(env).update(methods, observation_space=space or make_goal_space(POINT), action_space=POINT)
    return env


def make_relabeller(**attributes):
    with EnvFactory(partial(make_env, **attributes), {}) as factory:
        return GoalRelabeller(factory)


def make_trajectory(achieved_goals, rewards, terminated=False, next_desired_goal=(0, 0)):
    """Returns one step per instance, towards the desired goal (0, 0)."""
    rewards = np.float32([rewards])
    next_rows = np.float32([[(*goal, *next_desired_goal) for goal in achieved_goals]])
    flags = np.full(rewards.shape, terminated)
    return Transition(0 * next_rows, None, rewards, (), 0, rewards, flags, ~flags, next_rows, 0)


@pytest.mark.parametrize(
    "goal_space",
    [
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Dict(image=spaces.Box(0, 255, (2, 3), np.uint8), position=POINT),
    ],
)
def test_codec_moves_the_achieved_goal_of_any_space(goal_space):
    space = spaces.Dict(dict(make_goal_space(goal_space), camera=goal_space, z=POINT), seed=0)
    observations = ObservationCodec(space)
    codec, first, second = GoalCodec(observations), space.sample(), space.sample()
    rows = np.stack([observations.encode_observation(x) for x in (first, second)])
    actual = codec.replace_desired_goals(rows, rows[::-1], np.array([[True], [False]]))
    expected = observations.encode_observation(first | {DESIRED_GOAL: second[ACHIEVED_GOAL]})
    np.testing.assert_array_equal(actual, [expected, rows[1]])
    goals = codec.decode_goals(codec.read_goals(rows, DESIRED_GOAL), DESIRED_GOAL)
    for batch, value in zip(*map(jax.tree.leaves, (goals, second[DESIRED_GOAL])), strict=True):
        np.testing.assert_allclose(batch[1], value, rtol=1e-6, strict=True)


@pytest.mark.parametrize("vector_class", [SyncVectorEnv, AsyncVectorEnv])
def test_methods_of_a_vector_environment_come_from_one_instance(vector_class):
    options = {"context": "spawn"} if vector_class is AsyncVectorEnv else {}
    make_instance = partial(gymnasium.wrappers.TimeLimit, make_env(), 5)
    make_instance.args[0].compute_reward = np.add
    with contextlib.closing(vector_class([make_instance], **options)) as env:
        assert find_goal_methods(env) == {"compute_reward": np.add}


def test_wrapper_overrides_a_method_and_an_abstract_method_is_ignored():
    def compute_terminated(*_):
        raise NotImplementedError

    compute_terminated.__isabstractmethod__ = True
    env = make_env(compute_reward=compute_distance, compute_terminated=compute_terminated)
    wrapper = TransformReward(env, abs)
    wrapper.compute_reward = compute_sparse_reward
    assert find_goal_methods(wrapper) == {"compute_reward": compute_sparse_reward}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"space": POINT}, r"achieved_goal and desired_goal \(got Box\), and the method compute_r"),
        (
            {"space": spaces.Dict(desired_goal=POINT), "compute_reward": compute_distance},
            r"a Dict observation with achieved_goal \(got the keys \['desired_goal'\]\), which",
        ),
        (
            {"space": spaces.Dict(desired_goal=POINT, achieved_goal=spaces.Discrete(2))},
            r"equally shaped spaces .* \(got Discrete\(2\) and Box",
        ),
        ({}, r"her requires the method compute_reward\(achieved_goal, desired_goal, info\), which"),
    ],
)
def test_error_names_what_the_environment_lacks(attributes, message):
    with pytest.raises(UsageError, match=message):
        make_relabeller(**attributes)


def test_default_warns_if_only_the_method_is_missing(caplog):
    for source, expected in (BitFlipEnv, True), ("CartPole-v1", False), (make_env, False):
        assert not caplog.messages
        with EnvFactory(source, {}) as factory:
            assert is_goal_conditioned(factory, warn=True) is expected
    assert "her is off, because it requires the method compute_reward" in caplog.text


@pytest.mark.parametrize(
    ("compute_reward", "expected_call_count"),
    [
        (compute_distance, 1),
        (lambda achieved, desired, _: np.linalg.norm(achieved - desired, axis=1)[:, None], 1),
        (lambda achieved, desired, _: np.linalg.norm(achieved - desired), 2),
        (lambda achieved, desired, _: np.linalg.norm(achieved - desired, axis=0), 2),
        (lambda achieved, desired, _: float(np.hypot(*(achieved - desired))), 2),
    ],
)
def test_method_is_called_once_per_batch_or_else_once_per_goal(
    compute_reward, expected_call_count, caplog
):
    calls = []
    relabeller = make_relabeller(compute_reward=lambda *x: calls.append(x) or compute_reward(*x))
    query = GoalQuery(np.float32([[[3, 4], [0, 0]], [[1, 2], [1, 0]]]), np.ones(2, bool))
    for _ in range(2):
        calls.clear()
        assert relabeller.functions.compute_outcomes(query).reward.tolist() == [5, 2]
    assert len(calls) == expected_call_count and calls[0][0].dtype == np.float64
    assert caplog.text.count("once per goal") == expected_call_count - 1


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            {"compute_reward": lambda *arguments: arguments[2]["distance"]},
            "compute_reward.*raised KeyError: 'distance'.*info is not stored",
        ),
        (
            {"compute_reward": lambda *arguments: 2 * compute_sparse_reward(*arguments)},
            r"returns -2 for achieved_goal \[3. 4.\] and desired_goal \[0. 0.\], .* the reward -1",
        ),
        (
            {"compute_reward": lambda goals, *_: np.full(len(goals), -(goals != 0).any().real * 1)},
            "compute_reward",
        ),
        (
            {"compute_reward": lambda *x: np.where(compute_distance(*x), -1, np.inf)},
            "compute_reward returned inf for achieved_goal",
        ),
        (
            {"compute_reward": compute_sparse_reward, "compute_terminated": compute_distance},
            r"compute_terminated returns true for achieved_goal \[3. 4.\].* does not terminate",
        ),
    ],
)
def test_method_that_contradicts_a_real_step_is_rejected(methods, message):
    with pytest.raises(UsageError, match=message):
        make_relabeller(**methods).verify_trajectory(make_trajectory([(0, 0), (3, 4)], [0, -1]))


def test_rounded_goals_and_a_goal_that_changes_are_accepted():
    relabeller = make_relabeller(compute_reward=compute_sparse_reward)
    # In float32, 0.1 is rounded up to beyond the threshold.
    assert relabeller.verify_trajectory(make_trajectory([(0.1, 0)], [0])).tolist() == [[0]]
    relabeller.verify_trajectory(
        make_trajectory([(3, 4), (0, 0)], [0, 0], next_desired_goal=(3, 4))
    )
    with pytest.raises(UsageError, match="returns -1"):
        relabeller.verify_trajectory(make_trajectory([(0.10001, 0)], [0]))


@pytest.mark.parametrize("has_method", [False, True])
def test_termination_is_inferred_only_without_the_method(has_method):
    methods = {"compute_terminated": lambda *_: False} if has_method else {}
    relabeller = make_relabeller(compute_reward=compute_sparse_reward, **methods)
    # The first real step is a success that terminates. The second is relabelled as a success.
    trajectory = make_trajectory([(0, 0), (3, 4)], [0, -1], terminated=[[True, False]])
    masks = np.ones((1, 2, 1), bool)
    trajectory = trajectory._replace(action_mask=masks, next_action_mask=masks)
    sampling = Sampling(4, 32, 2, hindsight_fraction=1.0)
    buffer = ReplayBuffer(trajectory, sampling, goal_codec=relabeller.codec)

    @jax.jit
    def sample_successes(key):
        windows, _ = buffer.sample(buffer.add(buffer.init(), trajectory), key)
        rewards = jnp.zeros(windows.goal_query.mask.shape)
        return relabeller.apply_outcomes(windows, GoalOutcomes(rewards, rewards > 0))

    windows = jax.device_get(sample_successes(jax.random.key(0)))
    is_selected = (windows.steps > 0) & (windows.rows.observation[:, 0, 2] == 3)
    assert set(windows.terminal[is_selected]) == {not has_method}


@pytest.mark.parametrize(
    ("non_terminal_rewards", "terminal_rewards", "expected_threshold"),
    [
        ([-1], [0], -0.5),
        ([0], [1, 0], 0.5),
        ([-1, 0], [0], np.inf),
        ([-1], [-1], np.inf),
        ([0.998], [0.999], np.inf),
        ([-1, -1], [], np.inf),
        ([], [-1, -1], np.inf),
    ],
)
def test_threshold_separates_terminal_rewards_from_all_others(
    non_terminal_rewards, terminal_rewards, expected_threshold
):
    maxima = RewardMaxima.init()
    for terminated, rewards in enumerate([non_terminal_rewards, terminal_rewards]):
        for reward in rewards:
            trajectory = make_trajectory([(0, 0)] * 2, [reward, 9], bool(terminated))
            maxima = maxima.add_steps(trajectory, np.array([[True, False]]))
    assert maxima.compute_threshold() == expected_threshold


def test_statistics_receive_about_as_many_successes_as_real_steps():
    relabeller = make_relabeller(compute_reward=compute_sparse_reward)
    trajectory = make_trajectory([(1 + index, 1) for index in range(400)], [-1] * 400)
    mixed = jax.jit(relabeller.mix_in_successes)(
        trajectory, relabeller.verify_trajectory(trajectory)
    )
    is_success = np.asarray(mixed.reward) == 0
    assert is_success.mean() == pytest.approx(0.5, abs=0.1)
    expected_goals = trajectory.next_observation[..., :2] * is_success[..., None]
    np.testing.assert_array_equal(np.asarray(mixed.observation)[..., 2:], expected_goals)


def test_numpy_method_of_a_jax_environment_is_rejected():
    class NumpyRewardEnv(JaxBitFlipEnv):
        compute_reward = staticmethod(compute_distance)

    with EnvFactory(NumpyRewardEnv, {}) as factory:
        query = GoalQuery(jnp.zeros((1, 2, 3)), jnp.ones(1, bool))
        with pytest.raises(UsageError, match=r"TracerArrayConversionError.*must use jax\.numpy"):
            GoalRelabeller(factory).functions.compute_outcomes(query)
