"""Model fitting with action masks, random and rare terminations, placeholders and outliers."""

from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise import MBPO, PETS, Model
from plywise.agents.model_based.action_masks import sample_masks
from plywise.agents.model_based.class_balance import ClassBalance
from plywise.agents.model_based.data_filter import ValueRange, compute_reward_range
from plywise.core.action_codec import ActionCodec
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.datasets.dataset import load_dataset

KEY, ROW_COUNT = jax.random.key(0), 2000
SPACES = {
    "observation_space": spaces.Box(-np.inf, np.inf, (2,)),
    "action_space": spaces.Discrete(2),
}
SIZES = {"members": 2, "model_hidden_sizes": (16,), "reward_hidden_sizes": (16, 16)}


def make_dataset(seed=0):
    """Returns a dataset in which action 1 adds 0.2 to feature 0 and action 0 subtracts 0.2.

    The reward is feature 0 of the next observation.
    """
    generator = np.random.default_rng(seed)
    observations = generator.uniform(-1, 1, (ROW_COUNT, 2))
    actions = generator.integers(2, size=ROW_COUNT)
    next_observations = observations + np.outer(0.4 * actions - 0.2, [1, 0])
    return {
        "observations": observations,
        "actions": actions,
        "rewards": next_observations[:, 0].copy(),
        "next_observations": next_observations,
        "terminations": np.zeros(ROW_COUNT, bool),
        "starts": np.ones(ROW_COUNT, bool),
    }


@pytest.fixture(scope="module")
def fit_model():
    """Returns a function that fits one `Model` from its initial state, so that it compiles once."""
    model = Model(SimpleNamespace(**SPACES), **SIZES)
    initial_state = model.state

    def fit_new_model(dataset):
        model.state, model._fit_count = initial_state, 0
        model.fit(dataset)
        return model

    return fit_new_model


@jax.jit(static_argnums=0)
def sample_steps(world_model, state, observations, actions):
    return world_model.step(state, observations, actions, KEY)


@pytest.mark.parametrize(
    "terminal_observation", ["true", "nan", "zeros", "previous", "reset", "huge"]
)
@pytest.mark.slow
def test_random_terminations_are_sampled_for_any_terminal_observation(
    fit_model, terminal_observation
):
    dataset, generator = make_dataset(), np.random.default_rng(1)
    terminated = (dataset["actions"] == 1) & (generator.random(ROW_COUNT) < 0.3)
    replacements = {
        "true": dataset["next_observations"],
        "nan": np.full((ROW_COUNT, 2), np.nan),
        "zeros": np.zeros((ROW_COUNT, 2)),
        "previous": dataset["observations"],
        "reset": generator.uniform(-1, 1, (ROW_COUNT, 2)),
        "huge": np.full((ROW_COUNT, 2), 1e6),
    }
    dataset["next_observations"][terminated] = replacements[terminal_observation][terminated]
    model, test_dataset = fit_model(dataset | {"terminations": terminated}), make_dataset(2)
    steps = sample_steps(
        model._model, model.state, test_dataset["observations"], test_dataset["actions"]
    )
    assert steps.terminated[test_dataset["actions"] == 1].mean() == pytest.approx(0.3, abs=0.05)
    assert steps.terminated[test_dataset["actions"] == 0].mean() < 0.01
    np.testing.assert_allclose(steps.next_observation, test_dataset["next_observations"], atol=0.03)
    np.testing.assert_allclose(steps.reward, test_dataset["rewards"], atol=0.1)


def test_four_terminations_are_learned(fit_model):
    dataset, test_dataset = make_dataset(), make_dataset(2)
    dataset["observations"] *= 0.5
    dataset["observations"][:4, 1] = dataset["next_observations"][:4, 1] = [0.8, 0.85, 0.9, 0.95]
    dataset["next_observations"][4:, 1] *= 0.5
    dataset["terminations"][:4] = True
    observations = test_dataset["observations"] * [0.5, 1]
    probabilities = fit_model(dataset).predict(observations, test_dataset["actions"]).termination
    assert (probabilities[observations[:, 1] > 0.8] > 0.5).mean() > 0.9
    assert probabilities[observations[:, 1] < 0.5].mean() < 0.005


def test_oversampling_does_not_bias_a_rare_random_termination(fit_model):
    terminated, test_dataset = np.arange(ROW_COUNT) % 100 == 0, make_dataset(2)
    model = fit_model(make_dataset() | {"terminations": terminated})
    probabilities = model.predict(test_dataset["observations"], test_dataset["actions"]).termination
    assert probabilities.mean() == pytest.approx(0.01, rel=0.3)
    assert probabilities.max() < 0.1


def test_model_predictions_are_unchanged_by_jax_enable_x64(fit_model):
    dataset = make_dataset()
    expected = fit_model(dataset).predict(dataset["observations"], dataset["actions"])
    with jax.enable_x64(True):
        actual = fit_model(dataset).predict(dataset["observations"], dataset["actions"])
    np.testing.assert_equal(tuple(actual), tuple(expected))


def test_class_balance_matches_hand_computation():
    # Of 10 valid rows, the columns have 1, 9, 5 and 10 positive labels.
    labels = 1.0 * (jnp.arange(11)[:, None] < jnp.array([[1, 9, 5, 10]]))
    balance = ClassBalance.from_labels(labels, jnp.arange(11) < 10)
    np.testing.assert_allclose(balance.logit_shift, [np.log(3), -np.log(3), 0, 0], atol=1e-5)
    np.testing.assert_allclose(balance.weights[0], [3 / 1.2, 1 / 1.2, 1, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("array_name", "outlier", "scale", "offset"),
    [
        ("observations", 1e6, 1, 0),
        ("next_observations", -1e6, 1, 0),
        ("rewards", 1e6, 1, 0),
        ("rewards", -1e30, 1, 0),
        ("observations", 1.0, 1e-8, 0),
        ("rewards", 1e16, 1e10, 0),
        ("observations", 0.0, 1, 1e4),
    ],
)
@pytest.mark.slow
def test_outlier_does_not_affect_predictions_at_any_scale_or_offset(
    fit_model, array_name, outlier, scale, offset
):
    dataset, test_dataset = make_dataset(), make_dataset(2)
    for name in ("observations", "next_observations", "rewards"):
        dataset[name] = scale * dataset[name] + offset
    dataset[array_name][3] = outlier
    prediction = fit_model(dataset).predict(
        scale * test_dataset["observations"] + offset, test_dataset["actions"]
    )
    next_observations = (prediction.next_observation - offset) / scale
    np.testing.assert_allclose(next_observations, test_dataset["next_observations"], atol=0.03)
    np.testing.assert_allclose(
        (prediction.reward - offset) / scale, test_dataset["rewards"], atol=0.1
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 0, 0, 2, 2, 2, 22], 22),
        ([0, 0, 0, 2, 2, 2, 23], 4),
        ([0, 0, 0, 2, 1e6, 1e6, 1e6], 1e6),
        ([0, 0, 0, 0, 0, 0, 1e6], 1e6),
        ([1, 1, 1, 1, 1, 1, 1e6], 2),
    ],
)
def test_value_range_clips_only_isolated_distant_values(values, expected):
    column = jnp.float32(values)[:, None]
    clipped = ValueRange.from_values(column, jnp.ones(7, bool), 3).clip_outliers(column)
    assert clipped[:, 0].tolist() == [*values[:-1], expected]


@pytest.mark.parametrize(
    ("step_reward", "rare_rewards", "is_terminal", "expected"),
    [
        (-1, [20], False, 20),
        (-0.01, [10], True, 10),
        (-0.01, [10], False, 0),
        (-0.01, [10, 10], False, 10),
        (-1, [1e6], True, 0),
        (0, [1e6], False, 1e6),
    ],
)
@pytest.mark.slow
def test_rare_goal_reward_is_not_an_outlier(step_reward, rare_rewards, is_terminal, expected):
    rewards = jnp.float32(rare_rewards + [step_reward] * 1000)
    terminated = (rewards != step_reward) & is_terminal
    reward_range = compute_reward_range(rewards, terminated, jnp.ones(len(rewards), bool))
    assert reward_range.clip_outliers(rewards)[0] == expected


def add_masks(dataset):
    """Forbids action 1 where the second feature is positive."""
    is_illegal = dataset["observations"][:, 1] > 0
    masks = np.column_stack([np.ones(ROW_COUNT, bool), ~is_illegal])
    actions = np.where(is_illegal, 0, dataset["actions"])
    return dataset | {"actions": actions, "action_masks": masks, "next_action_masks": masks}


@pytest.mark.slow
def test_model_environment_reproduces_the_action_masks_of_its_dataset(fit_model):
    model = fit_model(add_masks(make_dataset()))
    probabilities = model.predict_action_masks([[0, -0.5], [0, 0.5]])
    np.testing.assert_allclose(probabilities, [[1, 1], [1, 0]], atol=0.01)
    env = model.environment()

    def run_episode(key):
        state, first_time_step = env.reset(env.parameters, key)
        return first_time_step, env.step(env.parameters, state, jnp.int32(0), key)[1]

    for time_step in jax.jit(jax.vmap(run_episode))(jax.random.split(KEY, 100)):
        feature = time_step.observation[:, 1]
        assert (time_step.action_mask[:, 1] == (feature < 0))[abs(feature) > 0.1].all()
        assert time_step.action_mask[:, 0].all()


@pytest.mark.slow
def test_pets_plans_only_legal_actions_after_the_first(fit_model):
    state = fit_model(add_masks(make_dataset())).state
    agent = PETS(**SIZES, discount=1, reward_function=lambda x, action, y: action).build(
        Spec(**SPACES)
    )
    # Every step of the plan prefers action 1.
    plans, first_mask = jnp.tile(jnp.float32([[[-1, 1]]]), (3, 1, 1)), jnp.ones(2, bool)
    roll_out_plans = jax.vmap(lambda x: agent.roll_out_plans(state, x, first_mask, plans, KEY))
    returns, actions = jax.jit(roll_out_plans)(jnp.float32([[0, -0.5], [0, 0.5]]))
    assert returns[:, 0].tolist() == [3, 1]
    assert actions[..., 0].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_sampled_masks_follow_their_probabilities_and_allow_a_value_of_each_component():
    probabilities = jnp.tile(jnp.array([[1, 0.3, 0.01, 1e-6, 1e-3]]), (4000, 1))
    masks = sample_masks(ActionCodec(spaces.MultiDiscrete([3, 2])), probabilities, KEY)
    np.testing.assert_allclose(masks[:, 1].mean(), 0.3, atol=0.03)
    assert (np.delete(masks, 1, axis=1) == [[True, False, False, True]]).all()


class LockedActionEnv(gymnasium.Env):
    """At START, action 1 has reward 0.3, and action 0 leads to LOCKED.

    At LOCKED, only action 0 is legal, with reward 0. Half of the episodes begin at UNLOCKED, where
    action 1 is legal and has reward 1.
    """

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    START, LOCKED, UNLOCKED = (0.0, 0.0), (1.0, 0.0), (1.0, 1.0)

    def action_masks(self):
        return np.array([True, self.state != self.LOCKED])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.START if self.np_random.random() < 0.5 else self.UNLOCKED
        return np.float32(self.state), {}

    def step(self, action):
        reward = action * (0.3 if self.state == self.START else 1.0)
        terminated = bool(self.state != self.START or action == 1)
        self.state = self.state if terminated else self.LOCKED
        return np.float32(self.state), reward, terminated, False, {}


# These functions give the illegal action reward 1, so only the mask stops an agent from choosing
# it.
LOCKED_FUNCTIONS = {
    "transition_function": lambda observation, action, key: observation.at[0].set(1),
    "reward_function": lambda observation, action, _: action * (0.3 + 0.7 * observation[0]),
    "termination_function": lambda observation, action, _: (observation[0] > 0) | (action == 1),
}


@pytest.mark.slow
def test_mbpo_does_not_value_an_illegal_action():
    options = {"batch_size": 32, "rollouts": 10, "real_share": 0.5, "learning_rate": 3e-3}
    options |= {"warmup_steps": 100, "replay_size": 200, "eval_episodes": 0}
    run = plywise.train("mbpo", LockedActionEnv, steps=200, **LOCKED_FUNCTIONS | options)
    assert run.policy.act(LockedActionEnv.START, action_mask=[True, True]) == 1


@pytest.mark.slow
def test_mbpo_batches_clip_outliers_and_skip_steps_with_unknown_masks():
    options = {"batch_size": 40, "real_share": 0.99, "replay_size": 20, "imagined_size": 40}
    agent = MBPO(**LOCKED_FUNCTIONS | options).build(Spec(**SPACES))
    # The row with the outliers has an unknown mask.
    observations, rewards = jnp.float32([[[0, 1]], [[0, 1e6]]]), jnp.float32([[1], [1e6]])
    masks, all_false = jnp.array([[[True, False]], [[False, False]]]), jnp.zeros((2, 1), bool)
    transitions = Transition(
        *(observations, masks, jnp.zeros((2, 1), int), all_false, None, rewards, all_false),
        *(all_false, observations, None, masks),
    )

    @jax.jit
    def sample_batch_and_rollouts():
        policy = agent.init_policy(KEY)
        state = agent.add_transitions(
            AgentState(policy, agent.init_learner(policy, KEY)), transitions
        )
        model = state.policy.model._replace(
            observation_range=ValueRange(jnp.zeros(2), jnp.ones(2)),
            reward_range=ValueRange(jnp.float32(0), jnp.float32(1)),
            is_maskable=jnp.array([False, True]),
        )
        real_transitions = state.learner.real_storage
        rollouts, _ = agent.generate_model_rollouts(
            state.policy._replace(model=model), real_transitions, KEY, 1, 1
        )
        return agent.sample_batch(model, real_transitions, agent.model_buffer.init(), KEY), rollouts

    batch, rollouts = sample_batch_and_rollouts()
    records = jax.tree.map(lambda x: x[:-1], batch.rows)
    assert set(records.reward.ravel().tolist()) == {1, 2}
    assert records.observation.max() == rollouts.observation.max() == 2
    assert (batch.weight[:-1] == (records.reward[:, 0] == 1)).all()
    assert not records.action_mask[records.reward[:, 0] == 1, :, 1].any()
    assert not rollouts.action.any()


def test_offline_dataset_without_masks_stores_masks_as_unknown():
    agent = PETS(**LOCKED_FUNCTIONS, replay_size=ROW_COUNT).build(Spec(**SPACES))
    agent.fit_due_components = lambda state, *_: (state, {})
    transitions = jax.tree.map(lambda x: x[:, None], load_dataset(make_dataset(), agent.spec))

    @jax.jit
    def prefill_buffer():
        policy = agent.init_policy(KEY)
        return agent.prefill_buffer(
            AgentState(policy, agent.init_learner(policy, KEY)), transitions, KEY
        )

    assert not agent.real_buffer.get_steps(prefill_buffer().learner.real_storage).action_mask.any()
