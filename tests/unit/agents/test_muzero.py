"""MuZero's losses and gradients against hand-computed values or a reference implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from muzero_windows import make_window

from plywise import MuZero
from plywise.agents.tree_search.networks import MuZeroNetwork
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.search import Found

KEY = jax.random.key(0)
SPEC = Spec(observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(2))


def build_agent(**options):
    loss_options = {"value_loss": "squared", "reward_loss": "squared", "discount": 0.5}
    sizes = {"unroll_steps": 3, "td_steps": 2, "hidden_sizes": (4,), "latent_size": 3}
    disabled_options = {"prioritised": False, "reanalyse": 0, "consistency_weight": 0}
    disabled_options |= {"adaptive_scaling": False, "adaptive_horizon": False}
    agent = MuZero(**loss_options | sizes | disabled_options | options).build(SPEC)
    policy = agent.init_policy(KEY)
    return agent, AgentState(policy, agent.init_learner(policy, KEY))


@pytest.mark.slow
def test_loss_terms_match_hand_computed_values():
    agent, state = build_agent(value_weight=0.25, reward_weight=2, l2=0.1, reward_scale=3)
    # Zero weights predict zeros and a uniform policy. One bias of 4 is the only L2 contribution.
    parameters = jax.tree.map(lambda x: jnp.zeros_like(x).at[4].set(4), state.policy.parameters)
    assert agent.layout.unflatten_parameters(parameters).representation.layers[0].bias[0] == 4
    state = state._replace(policy=state.policy._replace(parameters=parameters))
    metrics = agent.learn(state, make_window(2, "terminated"), KEY).metrics
    expected = {
        "loss/reward": 2 * 0.5 * (3**2 + 6**2) / 3,
        "loss/value": 0.25 * 0.5 * (6**2 + 6**2 / 3),
        "loss/policy": np.log(2) * (1 + 1 / 3),
        # The unfitted normaliser leaves the observations 0 and 1 unchanged.
        "loss/observation": 2 * (0**2 + 1**2 / 3),
        "loss/regularisation": 0.1 * 0.5 * 16,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["loss/total"] == pytest.approx(sum(expected.values()))


def test_gradient_clipping_bounds_the_update_and_reports_the_unclipped_norm():
    agent, state = build_agent(optimizer=optax.sgd(1.0), max_gradient_norm=0.01)
    next_state, metrics, *_ = agent.learn(state, make_window(), KEY)
    parameter_update = next_state.policy.parameters.vector - state.policy.parameters.vector
    assert optax.tree.norm(parameter_update) == pytest.approx(0.01, rel=1e-3)
    assert metrics["learner/gradient_norm"] > 1


@pytest.mark.slow
def test_targets_outside_the_support_are_counted():
    agent, state = build_agent(reward_loss="categorical", reward_scale=1)
    assert agent.learn(state, make_window(), KEY)[1]["learner/clipped_targets"] == 1
    assert agent.learn(state, make_window(1, "terminated"), KEY)[1]["learner/clipped_targets"] == 0


@pytest.mark.parametrize(("head", "tolerance"), [("squared", 1e-4), ("categorical", 0.5)])
@pytest.mark.slow
def test_larger_reward_does_not_inflate_learned_values(head, tolerance):
    agent, state = build_agent(value_loss=head, compressed_mean=True)
    # The last parameter is the bias of the value head's last output.
    parameters = jax.tree.map(lambda x: x.at[-1].set(5.0), state.policy.parameters)
    state = state._replace(policy=state.policy._replace(parameters=parameters))

    def observe_reward(state, reward):
        transitions = Transition(*[jnp.zeros((1, 1, 1))] * 10)._replace(
            reward=jnp.float32([[reward]])
        )
        state = agent.observe(state, transitions)
        _, output = agent.layout.unflatten_parameters(state.policy.parameters).apply_prediction(
            jnp.zeros((3, 1))
        )
        return state, float(
            agent.value_support.decode_value(output)[0] / agent.get_reward_scale(state.policy)
        )

    state, previous_value = observe_reward(state, 1)
    _, next_value = observe_reward(state, -1000)
    assert previous_value > 1
    # Without adaptive_scaling, a categorical head guarantees only that values do not increase.
    assert 0 < next_value < previous_value * (1 + tolerance)
    assert head == "categorical" or next_value == pytest.approx(previous_value, rel=tolerance)


def test_temperature_follows_its_schedule():
    agent, _ = build_agent(temperatures=(1, 0.5, 0.25), temperature_steps=(10, 20), greedy_after=2)
    actual = [agent.get_temperature(jnp.int32(n), jnp.int32([1, 2])).tolist() for n in (9, 10, 99)]
    assert actual == [[1, 0], [0.5, 0], [0.25, 0]]


def randomise_parameters(agent, state):
    size = len(state.policy.parameters.vector)
    vector = jnp.float32(np.random.default_rng(0).normal(size=size))
    parameters = state.policy.parameters.replace_vector(vector)
    return state._replace(policy=state.policy._replace(parameters=parameters))


@pytest.mark.slow
def test_gradient_scaling_matches_manual_backpropagation():
    agent, state = build_agent(l2=0, observation_weight=0)
    policy = randomise_parameters(agent, state).policy
    weights, windows = agent.layout.unflatten_parameters(policy.parameters), make_window()
    windows = windows._replace(rows=windows.rows._replace(observation=windows.rows.observation + 1))
    targets = agent.compute_targets(policy, windows, KEY)
    compute_gradient = jax.grad(
        lambda x: agent.compute_loss(x, policy.statistics, windows, targets, KEY)[0]
    )

    # Manual backpropagation, from the last step to the first.
    def compute_head_loss(weights, latent, k):
        logits, value = weights.apply_prediction(latent)
        policy_loss = -(targets.policy[:, k] * jax.nn.log_softmax(logits)).sum()
        return (policy_loss + 0.5 * (value[0, 0] - targets.value[0, k]) ** 2) / (3 if k else 1)

    first_observation = windows.rows.observation[:, 0]
    latent, representation_vjp = jax.vjp(
        lambda w: w.apply_representation(policy.statistics, first_observation), weights
    )
    latents, steps = [latent], []
    for action in jax.nn.one_hot(targets.action.T, 2):
        step_dynamics = functools.partial(MuZeroNetwork.apply_dynamics, action=action)
        (latent, reward), vjp = jax.vjp(step_dynamics, weights, latent)
        latents.append(latent)
        steps.append((reward, vjp))
    gradient_terms, next_latent_gradient = [], 0
    for k in (3, 2, 1, 0):
        head_gradient, latent_gradient = jax.grad(compute_head_loss, (0, 1))(weights, latents[k], k)
        latent_gradient += 0.5 * next_latent_gradient
        if k:
            reward, vjp = steps[k - 1]
            model_gradient, next_latent_gradient = vjp(
                (latent_gradient, (reward - targets.reward[0, k - 1]) / 3)
            )
        else:
            (model_gradient,) = representation_vjp(latent_gradient)
        gradient_terms += [head_gradient, model_gradient]
    expected = sum(ravel_pytree(head_gradient)[0] for head_gradient in gradient_terms)
    np.testing.assert_allclose(
        compute_gradient(policy.parameters).vector, expected, rtol=1e-3, atol=1e-3
    )


def test_stored_value_weights_visited_actions_by_the_improved_policy():
    agent, state = build_agent(reward_scale=2, policy_smoothing=0.5)
    policy, values = jnp.float32([[0.1, 0.3, 0.6]]), jnp.float32([[8, 4, 0]])
    search_output = Found(None, jnp.int32([[1, 3, 0]]), policy, None, values)
    search_targets = agent.make_search_result(state.policy, search_output, jnp.ones((1, 3), bool))
    assert search_targets.value[0] == pytest.approx((0.25 * 8 + 0.75 * 4) / 2)
    np.testing.assert_allclose(search_targets.policy, policy / 2 + 1 / 6, rtol=1e-6)


def test_priorities_are_value_errors_and_importance_weights_scale_every_loss():
    agent, state = build_agent(prioritised=True, reward_scale=3)
    learn = jax.jit(agent.learn)
    single_weight_output, double_weight_output = (
        learn(state, make_window(2, "terminated", weight=w), KEY) for w in (1.0, 2.0)
    )
    assert single_weight_output.errors.tolist() == [3 * (1 + 0.5 * 2)]
    for name in ("reward", "value", "policy", "observation"):
        assert double_weight_output.metrics[f"loss/{name}"] == pytest.approx(
            2 * single_weight_output.metrics[f"loss/{name}"]
        )


@pytest.mark.slow
def test_reanalysis_trains_on_and_returns_new_search_targets():
    agent, state = build_agent(reanalyse=1, batch_size=1, policy_smoothing=0)
    state, windows = randomise_parameters(agent, state), make_window()
    update_output = jax.jit(agent.learn)(state, windows, KEY)
    first_rows = jax.tree.map(lambda x: x[:, 0], windows.rows)
    search_key, learn_key = jax.random.split(KEY)
    _, search_targets, _ = jax.jit(agent.plan_action)(
        state.policy, first_rows.observation, first_rows.action_mask, search_key, jnp.ones(1)
    )
    np.testing.assert_allclose(update_output.extras.policy, search_targets.policy, rtol=1e-4)
    assert not np.allclose(search_targets.policy, first_rows.extras.policy, atol=1e-3)
    extras = jax.tree.map(lambda x, y: x.at[:, 0].set(y), windows.rows.extras, search_targets)
    windows = windows._replace(rows=windows.rows._replace(extras=extras))
    baseline_output = jax.jit(build_agent()[0].learn)(state, windows, learn_key)
    assert update_output.metrics["loss/policy"] == pytest.approx(
        float(baseline_output.metrics["loss/policy"]), rel=1e-4
    )


def test_consistency_is_cosine_similarity_with_a_stop_gradient_on_the_target():
    agent, state = build_agent(consistency_weight=2)
    weights = agent.layout.unflatten_parameters(
        randomise_parameters(agent, state).policy.parameters
    )
    unrolled_latent, observed_latent = np.float32(np.random.default_rng(1).normal(size=(2, 3, 8)))

    def standardise_values(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    def apply_head(mlp, x):
        first_weight, shift, second_weight, bias = map(np.asarray, jax.tree.leaves(mlp))
        return second_weight @ np.maximum(0, standardise_values(first_weight @ x) + shift) + bias

    prediction = apply_head(
        weights.predictor, standardise_values(apply_head(weights.projector, unrolled_latent))
    )
    target = standardise_values(apply_head(weights.projector, observed_latent))
    cosine = (
        (prediction * target).sum(0)
        / np.linalg.norm(prediction, axis=0)
        / np.linalg.norm(target, axis=0)
    )
    actual, vjp = jax.vjp(
        jax.jit(lambda *latents: weights.compute_cosine_similarity(*latents)),
        unrolled_latent,
        observed_latent,
    )
    np.testing.assert_allclose(actual, cosine, atol=1e-4)
    assert [bool(gradient.any()) for gradient in vjp(jnp.ones(8))] == [True, False]
