"""MuZero on probe environments with known optimal values."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import SMALL_MUZERO, ConstantEnv, DelayedRewardEnv, PgxNim

import plywise
from plywise import MuZero

pytestmark = pytest.mark.slow

# Evaluation would compile the search again, for its own batch size.
BASE_OPTIONS = SMALL_MUZERO | {"eval_episodes": 0, "log_every": 1000}
TRAINING_OPTIONS = BASE_OPTIONS | {"updates_per_step": 2}
TRAINING_OPTIONS |= {"reanalyse": MuZero.reanalyse, "consistency_weight": MuZero.consistency_weight}
# The replay buffer is small so that stale search values are soon overwritten.
CONSTANT_ENV_OPTIONS = TRAINING_OPTIONS | {"replay_size": 100}


def compute_search_value(run, observation):
    """Returns the root search value of the encoded `observation`, in the environment's units."""
    policy = plywise.load(run.path, "latest")
    mask, key = np.ones((1, policy.spec.action_space.n), bool), jax.random.key(0)
    act = jax.jit(
        lambda x: policy.agent.act(policy.weights, np.int32([0]), x, mask, key, explore=False)
    )
    return float(act(np.float32([observation])).extras.value[0])


@pytest.mark.parametrize(
    "options",
    [{}, {"bootstrap": "search", "value_loss": "squared", "reward_loss": "squared"}],
    ids=["defaults", "search values and squared error"],
)
def test_values_bootstrap_through_truncation(options):
    run = plywise.train(
        MuZero(discount=0.9, **options), ConstantEnv, steps=1200, **CONSTANT_ENV_OPTIONS
    )
    assert compute_search_value(run, [0]) == pytest.approx(10, abs=0.4)


def test_termination_takes_precedence_over_truncation():
    kwargs = {"length": 1, "end_type": "both"}
    run = plywise.train(
        MuZero(discount=0.9), ConstantEnv, env_kwargs=kwargs, steps=400, **CONSTANT_ENV_OPTIONS
    )
    # The episode's only step leads to the model's absorbing state.
    assert compute_search_value(run, [0]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("search", "reward"), [("gumbel", 1e-4), ("gumbel", 1e5), ("puct", 1)])
def test_learns_a_delayed_reward_at_any_scale_with_offset_and_nested_spaces(search, reward):
    options = TRAINING_OPTIONS | {"env_kwargs": {"reward": reward}, "simulations": 8}
    run = plywise.train(MuZero(search=search), DelayedRewardEnv, steps=600, **options)
    for cue in (-1, 0, 1):
        assert run.policy.act({"phase": (0, [0]), "cue": cue}) == cue
    assert run.history[-1]["learner/clipped_targets"] == 0


def test_self_play_learns_both_players():
    options = TRAINING_OPTIONS | {
        "num_envs": 8,
        "updates_per_step": 0.5,
        "eval_opponent": "perfect",
        "eval_episodes": 2,
    }
    run = plywise.train(MuZero(discount=0.9), PgxNim, steps=2400, **options | {"td_steps": 1})
    observations = np.eye(6)
    assert [run.policy.act(observations[n], [1, n > 1]) + 1 for n in (5, 4, 2, 1)] == [2, 1, 2, 1]
    assert compute_search_value(run, observations[3]) == pytest.approx(-0.9, abs=0.25)
    # With five stones, the first player wins.
    assert run.history[-1]["eval/first_wins"] == run.history[-1]["eval/second_losses"] == 1


class MixedActionEnv(gymnasium.Env):
    """One step, whose optimal throttle and gear are determined by the observed cue."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict({"gear": spaces.Discrete(2), "throttle": spaces.Box(0, 10, (1,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = abs(action["throttle"][0] - (3, 8)[self.cue]) / 5 + (action["gear"] != self.cue) / 2
        return np.float32([0]), -float(error), True, False, {}


def test_sampled_search_learns_mixed_actions():
    run = plywise.train(
        MuZero(discount=0.5), MixedActionEnv, steps=800, **TRAINING_OPTIONS | {"simulations": 8}
    )
    for cue, throttle in enumerate((3, 8)):
        action = run.policy.act([cue])
        assert (action["gear"], action["throttle"][0]) == (cue, pytest.approx(throttle, abs=0.3))


class ImageHalfEnv(gymnasium.Env):
    """One step, in which the action must identify the bright half of the image."""

    action_space = spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = spaces.Box(0, 255, (size, size, 1), np.uint8)

    def make_image(self, half_index):
        image = np.zeros(self.observation_space.shape, np.uint8)
        np.array_split(image, 2)[half_index][:] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half_index = self.np_random.integers(2)
        return self.make_image(self.half_index), {}

    def step(self, action):
        return self.make_image(0), float(action == self.half_index), True, False, {}


@pytest.mark.parametrize("size", [8, 24])
def test_learns_from_small_and_large_images(size):
    options = BASE_OPTIONS | {"channels": 4, "batch_size": 16, "updates_per_step": 1}
    run = plywise.train(MuZero(), ImageHalfEnv, env_kwargs={"size": size}, steps=150, **options)
    assert [run.policy.act(ImageHalfEnv(size).make_image(half_index)) for half_index in (0, 1)] == [
        0,
        1,
    ]
    assert ("loss/observation" in run.history[-1]) == (size == 8)
