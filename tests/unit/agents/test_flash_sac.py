"""FlashSAC's networks, update and exploration, against hand-computed values and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from plywise import FlashSAC, UsageError
from plywise.agents.components.action_heads import RepeatedNoiseActionHead
from plywise.core.agent import AgentState
from plywise.core.prng import sample_normal, split_key
from plywise.core.spec import Spec
from plywise.networks.batch_norm_mlp import BatchNormMLP
from plywise.networks.parameter_layout import ParameterLayout
from plywise.replay.windows import ReplayRecord, Windows

KEY = jax.random.key(0)
BOX = spaces.Box(-1, 1, (1,))
SPEC = Spec(observation_space=BOX, action_space=BOX)
ATOMS = np.linspace(-5, 5, 5)


def apply_network(arrays, prefix, x, moments=None):
    """Returns the outputs of a network with one hidden layer for rows `x`, and its moments."""
    x = x @ arrays[f"{prefix}/layers/0/weight"].T
    mean, variance = moments = (x.mean(0), x.var(0)) if moments is None else moments
    x = (x - mean) / np.sqrt(variance + 1e-5) * arrays[f"{prefix}/layers/0/scale"]
    x = np.maximum(0, x + arrays[f"{prefix}/layers/0/offset"])
    return x @ arrays[f"{prefix}/output/weight"].T + arrays[f"{prefix}/output/bias"].T, moments


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def sample_action(outputs, noise):
    log_std = -10 + 6 * (1 + np.tanh(outputs[:, 1:]))
    x = outputs[:, :1] + np.exp(log_std) * noise
    log_density = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) + 2 * np.log(np.cosh(x))
    return np.tanh(x), log_density[:, 0]


def project_distribution(probabilities, values):
    target = np.zeros(len(ATOMS))
    for probability, value in zip(probabilities, values.clip(-5, 5), strict=True):
        lower_index = min(int((value + 5) // 2.5), len(ATOMS) - 2)
        fraction = (value - ATOMS[lower_index]) / 2.5
        target[lower_index : lower_index + 2] += probability * np.array([1 - fraction, fraction])
    return target


def compute_numerical_gradient(compute_loss, parameters):
    def evaluate_loss(shift):
        return compute_loss(parameters.replace_vector(parameters.vector + shift).split_arrays())

    shifts = 1e-6 * np.eye(len(parameters.vector))
    return np.array([(evaluate_loss(x) - evaluate_loss(-x)) / 2e-6 for x in shifts])


@pytest.mark.slow
def test_the_update_matches_a_numpy_reference():
    options = {"hidden_sizes": (3,), "atoms": 5, "n_step": 1, "discount": 0.9, "reward_scale": 2}
    options |= {"initial_temperature": 0.3, "project_weights": False, "target_rate": 0.25}
    agent = FlashSAC(optimizer=optax.sgd(1.0), **options).build(SPEC)
    generator = np.random.default_rng(0)
    observations, actions = generator.uniform(-1, 1, (2, 6, 2, 1))
    # The first reward leaves the support, and the second lands exactly on an atom.
    rewards = np.array([4, 1.25, -1, 0.3, 0, -0.6])
    terminated, weights = np.arange(6) == 1, generator.uniform(0.5, 1.5, 6)
    rows = ReplayRecord(
        *(observations, actions, None, np.stack([rewards] * 2, 1), np.stack([terminated] * 2, 1)),
        *(None, np.ones((6, 2, 0), bool)),
    )

    @jax.jit
    def run_update():
        learner = agent.init_learner(policy := agent.init_policy(KEY), KEY)
        learner = learner._replace(target_critics=agent.critics_layout.init(jax.random.key(1)))
        state = AgentState(policy, learner)
        batch = jax.tree.map(jnp.asarray, Windows(rows, np.ones(6, int), None, None, weights))
        return (
            state,
            agent.learn(state, batch, KEY),
            [sample_normal(x, (6, 1)) for x in split_key(KEY)],
        )

    (policy, learner), output, (next_noise, noise) = jax.tree.map(np.float64, run_update())
    observation, next_observation = observations.swapaxes(0, 1)
    actor = policy.actor.split_arrays()
    next_outputs, _ = apply_network(actor, "members/0", next_observation, policy.moments[0])
    next_action, next_log_density = sample_action(next_outputs, next_noise)
    joint_batch = np.block([[observation, actions[:, 0]], [next_observation, next_action]])

    def apply_critics(arrays, x, moments=(None, None)):
        results = [apply_network(arrays, f"members/{i}", x, moments[i]) for i in range(2)]
        return compute_softmax(np.array([x for x, _ in results])), [x for _, x in results]

    next_probabilities = apply_critics(learner.target_critics.split_arrays(), joint_batch)[0][:, 6:]
    critic_indices = (next_probabilities @ ATOMS).argmin(0)
    assert set(critic_indices) == {0, 1}
    targets = np.array(
        [
            project_distribution(
                next_probabilities[critic_indices[i], i],
                2 * rewards[i] + 0.9 * ~terminated[i] * (ATOMS - 0.3 * next_log_density[i]),
            )
            for i in range(6)
        ]
    )
    assert targets[1] == pytest.approx([0, 0, 0, 1, 0])

    def compute_critic_loss(arrays):
        probabilities = apply_critics(arrays, joint_batch)[0][:, :6]
        return (weights * -(targets * np.log(probabilities)).sum((0, 2))).mean()

    critics = learner.critics.split_arrays()
    _, critic_moments = apply_critics(critics, joint_batch)

    def compute_actor_loss(arrays):
        action, log_density = sample_action(
            apply_network(arrays, "members/0", observation)[0], noise
        )
        probabilities, _ = apply_critics(critics, np.hstack([observation, action]), critic_moments)
        return (weights * (0.3 * log_density - (probabilities @ ATOMS).min(0))).mean()

    next_policy, next_learner = output.state
    assert output.metrics["loss/critics"] == pytest.approx(compute_critic_loss(critics), rel=1e-5)
    assert output.metrics["loss/actor"] == pytest.approx(compute_actor_loss(actor), rel=1e-4)
    assert output.metrics["learner/clipped_targets"] == pytest.approx(1 / 6)
    for compute_loss, parameters, next_parameters in [
        (compute_critic_loss, learner.critics, next_learner.critics),
        (compute_actor_loss, policy.actor, next_policy.actor),
    ]:
        gradient = compute_numerical_gradient(compute_loss, parameters)
        np.testing.assert_allclose(parameters.vector - next_parameters.vector, gradient, atol=1e-3)
    expected = 0.75 * learner.target_critics.vector + 0.25 * next_learner.critics.vector
    np.testing.assert_allclose(next_learner.target_critics.vector, expected, atol=1e-6)
    # The first update replaces both moving averages.
    _, actor_moments = apply_network(actor, "members/0", observation)
    np.testing.assert_allclose(next_policy.moments[0], actor_moments, atol=1e-6)
    np.testing.assert_allclose(next_policy.greedy_actor.vector, next_policy.actor.vector)


def make_residual_network(vector):
    layout = ParameterLayout(BatchNormMLP([1, 2, 1], "relu", block_count=1))
    return layout.unflatten_parameters(jnp.resize(jnp.float32(vector), 59))


def test_a_residual_block_matches_hand_computation():
    network = make_residual_network([1])
    moments = [jnp.float32([[x], [4 - 1e-5]]).repeat(size, 1) for x, size in [(2, 8), (30, 2)]]
    network = jax.tree.map(
        lambda x: jnp.float32([[3], [1]]) if x is network.embedding else x, network
    )
    # The stream is (6, 2). The block's units are (8 - 2) / 2 + 1 = 4, then (32 - 30) / 2 + 1 = 2.
    outputs, _ = network(jnp.float32([[2]]), moments)
    assert outputs.item() == pytest.approx((8 + 4) / np.sqrt((8**2 + 4**2) / 2) + 1)


def test_projection_fixes_each_norm_and_keeps_directions_and_biases():
    network = make_residual_network([3, 4])
    projected = jax.jit(BatchNormMLP.project_parameters)(network)
    assert projected.embedding.tolist() == [[1], [1]]
    np.testing.assert_allclose(projected.blocks[0][0].weight, [[0.6, 0.8]] * 8, rtol=1e-6)
    np.testing.assert_allclose(projected.output.weight, [[0.6, 0.8]], rtol=1e-6)
    np.testing.assert_allclose(projected.rms_scale.ravel(), np.sqrt(2) * np.array([0.6, 0.8]), 1e-6)
    for layer in projected.blocks[0]:
        # The scales and offsets 3, 4, 3, 4, ... have a squared norm of 25 per feature.
        expected = np.resize([0.6, 0.8], (2, len(layer.scale)))
        np.testing.assert_allclose([layer.scale, layer.offset], expected, rtol=1e-6)
    assert projected.output.bias == network.output.bias


@pytest.mark.parametrize("is_warming_up", [False, True])
def test_noise_repeats_for_k_steps_with_probability_proportional_to_k_to_the_minus_2(is_warming_up):
    head, env_count = RepeatedNoiseActionHead(1, max_steps=3), 20_000

    def select_action(noise, key):
        action, noise = head.sample_action(
            jnp.zeros((env_count, 2)), None, noise, is_warming_up, key
        )
        return noise, action[:, 0]

    actions = np.asarray(
        jax.lax.scan(select_action, head.init_noise(env_count), split_key(KEY, 5))[1]
    )
    run_lengths = (actions == actions[0]).cumprod(0).sum(0)
    expected = [1, 0, 0, 0, 0] if is_warming_up else np.array([36, 9, 4, 0, 0]) / 49
    assert np.bincount(run_lengths, minlength=6)[1:] / env_count == pytest.approx(
        expected, abs=0.01
    )
    assert actions.std(1) == pytest.approx(3**-0.5 if is_warming_up else np.exp(-4), rel=0.03)


def test_unsupported_actions_and_sizes_are_rejected():
    with pytest.raises(UsageError, match=r"FlashSAC requires actions that are continuous.*dqn"):
        FlashSAC().build(Spec(observation_space=BOX, action_space=spaces.Discrete(2)))
    with pytest.raises(UsageError, match="residual_blocks=1 requires hidden_sizes"):
        FlashSAC(residual_blocks=1, hidden_sizes=())
    with pytest.raises(UsageError, match="batch normalisation requires batch_size >= 2, got 1"):
        FlashSAC(batch_size=1)
    with pytest.raises(UsageError, match="recency_steps has no effect when prioritised is set"):
        FlashSAC(prioritised=True, recency_steps=10)
