"""`Model` on systems with known dynamics, and offline dataset loading."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise import Model, UsageError
from plywise.agents.model_based.data_split import get_held_out_indices
from plywise.agents.model_based.diagnostics import compute_model_diagnostics
from plywise.core.spec import Spec
from plywise.datasets.dataset import load_dataset
from plywise.replay.transition_buffer import StepBatch, TransitionBuffer

SPACES = {"observation_space": spaces.Box(-9, 9, (1,)), "action_space": spaces.Box(0, 4, (1,))}
LINE_ENV, KEY = SimpleNamespace(**SPACES), jax.random.key(0)


def make_dataset(apply_dynamics, row_count=400, seed=0):
    generator = np.random.default_rng(seed)
    observation, action = (
        generator.uniform(-2, 2, (row_count, 1)),
        generator.uniform(0, 4, (row_count, 1)),
    )
    next_observation = apply_dynamics(observation, action, generator.normal(size=(row_count, 1)))
    return {
        "observations": observation,
        "actions": action,
        "rewards": 100 * next_observation[:, 0],
        "next_observations": next_observation,
        "terminations": next_observation[:, 0] > 1,
    }


def apply_linear_dynamics(observation, action, noise=0):
    return 0.5 * observation + 0.25 * action - 0.1


@pytest.fixture(scope="module")
def fitted_linear_model():
    model = Model(LINE_ENV, transition_model="linear", members=2)
    return model, model.fit(make_dataset(apply_linear_dynamics) | {"starts": np.arange(400) < 300})


@pytest.mark.slow
def test_probabilistic_ensemble_recovers_mean_and_noise_and_disagrees_out_of_distribution():
    def compute_mean(observation, action):
        return np.sin(2 * observation) + 0.1 * action**2

    def compute_std(observation):
        return 0.05 + 0.05 * (observation + 2)

    model = Model(LINE_ENV)
    model.fit(
        make_dataset(lambda x, a, z: compute_mean(x, a) + compute_std(x) * z, 6000), "transition"
    )
    observation, action = np.linspace(-1.8, 1.8, 19)[:, None], np.linspace(3.8, 0.2, 19)[:, None]
    in_distribution_prediction, out_of_distribution_prediction = (
        model.predict(observation, action),
        model.predict(observation + 8, action),
    )
    np.testing.assert_allclose(
        in_distribution_prediction.next_observation, compute_mean(observation, action), atol=0.07
    )
    np.testing.assert_allclose(
        in_distribution_prediction.noise, compute_std(observation), rtol=0.25
    )
    assert (
        out_of_distribution_prediction.disagreement.min()
        > 5 * in_distribution_prediction.disagreement.max()
    )
    assert in_distribution_prediction.reward is None


@pytest.mark.slow
def test_linear_model_is_exact_and_rewards_and_terminations_are_learned(fitted_linear_model):
    model, histories = fitted_linear_model
    prediction = model.predict([[-1], [1.8]], [[2], [4]])
    np.testing.assert_allclose(prediction.next_observation, [[-0.1], [1.8]], atol=1e-4)
    np.testing.assert_allclose(prediction.reward, [-10, 180], atol=6)
    np.testing.assert_allclose(prediction.termination, [0, 1], atol=0.01)
    assert list(histories) == ["transition", "reward", "termination", "initial"]
    training_losses, held_out_losses = histories["reward"]
    assert 3 < training_losses.shape[1] < 50
    assert (np.diff(np.nanmin(held_out_losses, axis=1)) >= 0).all()


def test_loaded_model_predicts_the_same_as_the_saved_model(fitted_linear_model, tmp_path):
    fitted_linear_model[0].save(tmp_path / "model")
    expected, actual = (
        x.predict([[1]], [[1]]) for x in (fitted_linear_model[0], Model.load(tmp_path / "model"))
    )
    np.testing.assert_equal(tuple(expected), tuple(actual))


def test_saving_a_model_preserves_other_files_in_its_directory(fitted_linear_model, tmp_path):
    (unrelated_file := tmp_path / ".partial" / "download").parent.mkdir()
    unrelated_file.touch()
    fitted_linear_model[0].save(tmp_path / "model")
    assert {*tmp_path.rglob("*")} == {unrelated_file, unrelated_file.parent, tmp_path / "model"}


@pytest.mark.slow
def test_ppo_trains_in_a_model_environment_that_truncates_at_the_horizon(fitted_linear_model):
    env = fitted_linear_model[0].environment(horizon=1)
    env_state, _ = env.reset(env.parameters, KEY)
    step = jax.jit(
        lambda x: env.step(env.parameters, env_state._replace(observation=x), -jnp.ones(1), KEY)
    )
    assert [bool(x) for x in step(jnp.zeros(1))[1][4:6]] == [False, True]
    options = {"steps": 2048, "rollout_steps": 32, "env_kwargs": {"horizon": 1}}
    run = plywise.train("ppo", fitted_linear_model[0].environment, **options)
    assert run.policy.act([0.0])[0] > 2.5


@pytest.mark.slow
def test_held_out_rows_are_never_trained_on():
    dataset = make_dataset(apply_linear_dynamics, 100)
    indices, is_valid = get_held_out_indices(jnp.int32(100), 10, 16)
    blocks, offsets = np.divmod(indices[is_valid], 10)
    assert blocks.tolist() == list(range(10)) and len(set(offsets.tolist())) > 3
    dataset["next_observations"][indices[is_valid]] += 5
    model = Model(LINE_ENV, transition_model="linear")
    training_losses, held_out_losses = model.fit(dataset, "transition")["transition"]
    assert training_losses.max() < 1e-6 < 1 < held_out_losses.min()


def test_unordered_rows_do_not_fit_the_initial_state_distribution():
    model = Model(
        LINE_ENV,
        transition_function=lambda x, a, key: x,
        reward_function=apply_linear_dynamics,
        termination_function=lambda x, a, y: y > 1,
    )
    model.fit(make_dataset(apply_linear_dynamics))
    with pytest.raises(UsageError, match=r"not yet fitted initial.* starts"):
        model.environment()


def test_gradient_descent_options_are_rejected_when_no_network_is_fitted(fitted_linear_model):
    custom_functions = {"reward_function": lambda *_: 0.0, "termination_function": lambda *_: False}
    with pytest.raises(UsageError, match=r"model_epochs has no effect when .* no learned network"):
        Model(LINE_ENV, transition_model="linear", model_epochs=3, **custom_functions)
    with pytest.raises(UsageError, match="epochs has no effect without a network"):
        fitted_linear_model[0].fit(make_dataset(apply_linear_dynamics), "transition", epochs=3)


def test_fitting_a_custom_component_warns_and_changes_nothing():
    model = Model(LINE_ENV, reward_function=lambda observation, action, next_observation: action[0])
    previous_state = model.state
    with pytest.warns(UserWarning, match="reward is a custom function"):
        assert model.fit(make_dataset(apply_linear_dynamics), "reward") == {}
    assert model.state is previous_state
    with pytest.raises(UsageError, match="not yet fitted transition"):
        model.predict([[0]], [[0]])


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("reward", lambda x, a, y: jnp.stack([x, y]), r"shape \(2, 1\)"),
        ("reward", lambda x, a, y: float(np.sin(x)[0]), "TracerArrayConversionError"),
        ("termination", lambda x, a, y: True if y[0] > 0 else False, "TracerBool"),  # noqa: SIM210
        ("termination", lambda x, a, y: y[0], "expected a bool result"),
        ("transition", lambda x, a: x, "TypeError"),
        ("reward", lambda x, a, y: y[7], "out-of-bounds"),
        ("initial", lambda key: jnp.zeros(3), r"shape \(3,\)"),
    ],
)
def test_invalid_custom_function_is_rejected_with_an_example(name, function, message):
    with pytest.raises(UsageError, match=f"{name}_function .*{message}.* example: def {name}"):
        Model(LINE_ENV, **{f"{name}_function": function})


def make_shift_ensemble(propagation):
    """Returns a model and state in which ensemble member n adds n to the observation."""
    options = {"transition_model": "linear", "members": 3, "propagation": propagation}
    model = Model(LINE_ENV, reward_function=lambda x, a, y: y[0], **options)
    transition_state = model.state.components["transition"]
    members = jax.tree.map(
        lambda x: jnp.zeros_like(x).at[:, -1].set(jnp.arange(3)), transition_state.members
    )
    components = model.state.components | {"transition": transition_state._replace(members=members)}
    return model._model, model.state._replace(components=components)


@pytest.mark.parametrize("propagation", ["ts1", "ts-infinity", "mean"])
@pytest.mark.slow
def test_propagation_selects_the_ensemble_member_of_each_particle(propagation):
    (model, state), zeros = make_shift_ensemble(propagation), jnp.zeros((6, 1))
    step = jax.jit(jax.vmap(lambda key: model.step(state, zeros, zeros, key).reward))
    shifts = np.asarray(step(jax.random.split(KEY, 300)))
    if propagation == "ts1":
        assert (np.sort(shifts) == [[0, 0, 1, 1, 2, 2]]).all()
        np.testing.assert_allclose(np.bincount(np.int32(shifts[:, 0])) / 300, 1 / 3, atol=0.1)
    else:
        assert (shifts == (1 if propagation == "mean" else [[0, 0, 1, 1, 2, 2]])).all()


def test_multi_step_error_and_disagreement_match_hand_computation():
    (model, state), buffer = make_shift_ensemble("ts1"), TransitionBuffer(Spec(**SPACES), 50)
    # Two environment instances whose observations increase by 1.5 per step, while the ensemble mean
    # predicts 1.
    observation, all_false = 1.5 * (jnp.arange(30.0) // 2)[:, None], jnp.zeros(30, bool)
    masks = jnp.ones((30, 0), bool)
    transitions = StepBatch(
        observation,
        0 * observation,
        observation[:, 0],
        all_false,
        observation + 1.5,
        all_false,
        jnp.full(30, 2),
        masks,
        masks,
    )
    real_transitions, is_valid = (
        buffer.add_steps(buffer.init(), transitions),
        jnp.arange(50) < 30,
    )
    metrics = jax.jit(
        lambda: compute_model_diagnostics(model, state, buffer, real_transitions, is_valid)
    )()
    assert [metrics[f"model/error_after_{n}"] for n in (1, 5, 10)] == [(0.5, 1), (2.5, 1), (5, 1)]
    assert metrics["model/error_after_20"].count == 0
    assert metrics["model/disagreement"].total == pytest.approx(np.std([0, 1, 2]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rewards": None}, "array rewards .* is missing"),
        ({"rewards": np.zeros(29)}, "array rewards .* 29 rows"),
        ({"observations": np.zeros((30, 2))}, r"array observations .* shape \(30, 2\)"),
        (
            {"next_observations": np.full((30, 1), np.nan)},
            "array next_observations .* nan in row 0",
        ),
        ({"actions": np.arange(30.0)}, "array actions .* 5.0 in row 5, .* action space"),
        ({"terminations": np.arange(30)}, "array terminations .* true or false"),
        ({"rewards": np.array(["1"] * 30)}, "array rewards .* must be numeric"),
        ({"rewards": np.array([{}] * 30)}, "array rewards .* cannot be read"),
        ({"truncation": np.zeros(30)}, "did you mean 'truncations'"),
    ],
)
def test_invalid_dataset_arrays_are_rejected_by_name(overrides, message):
    arrays = make_dataset(apply_linear_dynamics, 30) | overrides
    np.savez("steps", **{name: x for name, x in arrays.items() if x is not None})
    with pytest.raises(UsageError, match=message):
        load_dataset("steps.npz", Spec(**SPACES))


def test_tuples_of_rows_are_read_as_arrays():
    dataset = make_dataset(apply_linear_dynamics)
    tuple_dataset = {name: tuple(rows) for name, rows in dataset.items()}
    np.testing.assert_equal(
        *(tuple(load_dataset(x, Spec(**SPACES))) for x in (dataset, tuple_dataset))
    )


def test_dataset_with_nested_spaces_is_encoded_and_truncated_at_discontinuities():
    space = spaces.Dict({"gear": spaces.Discrete(3, start=1), "push": spaces.Box(0, 4, (1,))})
    arrays = {
        "observations": [0, 1, 5, 6],
        "starts": [1, 0, 0, 1],
        "next_observations": [1, 2, 6, 7],
        "actions/gear": [1, 3, 2, 1],
        "actions/push": [0, 4, 3, 2],
        "rewards": [[1], [2], [3], [4]],
        "terminations": [0.0, 0.0, 1.0, 0.0],
    }
    np.savez_compressed("steps", **arrays)
    transitions = load_dataset(
        "steps.npz", Spec(observation_space=LINE_ENV.observation_space, action_space=space)
    )
    assert transitions.action.tolist() == [[0, -1], [2, 1], [1, 0.5], [0, 0]]
    assert transitions.truncated.tolist() == [False, True, False, True]
    assert transitions.extras.tolist() == [True, False, False, True]
