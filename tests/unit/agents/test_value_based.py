"""The targets, networks and exploration of DQN and PQN, checked against hand-computed values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from module_helpers import fill_with

from plywise import DDPG, DQN, PQN, UsageError
from plywise.agents.components.joint_actions import JointActions
from plywise.agents.value_based.exploration import EpsilonGreedy
from plywise.agents.value_based.network import NoiseScale, rescale_q_values
from plywise.agents.value_based.options import EpsilonGreedyOptions
from plywise.agents.value_based.policy import QExtras
from plywise.collectors.numpy_actor import MIN_ROLLOUT_STEPS
from plywise.config.run_config import RunConfig
from plywise.core.action_codec import ActionCodec
from plywise.core.agent import AgentState
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.envs.factory import EnvFactory
from plywise.networks.mlp import Linear
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.windows import ReplayRecord, Windows
from plywise.training.memory_check import count_bytes

KEY = wrap_key(DUMMY_KEY)
BOX = spaces.Box(-9, 9, (1,))
SPEC = Spec(observation_space=BOX, action_space=spaces.Discrete(3))
LINEAR_OPTIONS = {
    "hidden_sizes": (),
    "duelling": False,
    "discount": 0.5,
    "reward_scale": 1,
    "max_gradient_norm": None,
    "optimizer": optax.sgd(0.1),
}
PLAIN_DQN_OPTIONS = LINEAR_OPTIONS | {"double_q": False, "munchausen": False, "n_step": 1}


def update_once(options, batch, weights, target_weights=None):
    """Returns the output of `learn`. Weights are the slope of each output, then each bias."""
    agent = options.build(SPEC)

    @jax.jit
    def init_and_learn(batch):
        policy = agent.init_policy(KEY)
        policy = policy._replace(network=policy.network.replace_vector(jnp.float32(weights)))
        learner = agent.init_learner(policy, KEY)
        if target_weights is not None:
            target_network = policy.network.replace_vector(jnp.float32(target_weights))
            learner = learner._replace(target_network=target_network)
        return agent.learn(AgentState(policy, learner), batch, KEY)

    return init_and_learn(batch)


def make_windows(rewards, steps, terminal, last_masks, weight=None):
    """Returns windows with observations 1, 2, ..., in which action 0 is taken."""
    rewards, steps, terminal = np.float32(rewards), np.int32(steps), np.array(terminal)
    shape = rewards.shape
    offsets = np.broadcast_to(np.arange(shape[1]), shape)
    is_bootstrap_row = (offsets == steps[:, None])[..., None]
    rows = ReplayRecord(
        observation=np.float32(offsets + 1)[..., None],
        action=np.zeros(shape, np.int32),
        extras=None,
        reward=rewards,
        terminated=terminal[:, None] & (offsets == steps[:, None] - 1),
        final=np.zeros(shape, bool),
        action_mask=np.where(is_bootstrap_row, np.bool_(last_masks)[:, None], True),
    )
    weight = np.ones(len(steps), np.float32) if weight is None else np.float32(weight)
    return Windows(rows, steps, terminal, np.zeros((len(steps), 0), bool), weight)


ONE_STEP_WINDOWS = make_windows(
    [[1, 0]] * 3, [1, 1, 1], [False, False, True], [[1, 1, 1], [1, 1, 0], [0, 0, 0]], [1, 2, 0.5]
)
"""Reward 1 on reaching observation 2: with all actions legal, without action 2, and terminal."""


@pytest.mark.parametrize(("double_q", "targets"), [(False, [6, 4, 1]), (True, [2, 2, 1])])
def test_dqn_update_matches_hand_computation(double_q, targets):
    # Online Q(x) = (0, x, -x) prefers action 1. The target network has Q(2) = (6, 2, 10).
    options = DQN(**PLAIN_DQN_OPTIONS | {"double_q": double_q, "target_rate": 0.25})
    weights, target_weights = np.array([0, 1, -1, 0, 0, 0.0]), np.array([3, 1, 5, 0, 0, 0])
    output = update_once(options, ONE_STEP_WINDOWS, weights, target_weights)
    targets, importance_weights = np.array(targets), ONE_STEP_WINDOWS.weight
    np.testing.assert_allclose(output.errors, targets)
    assert output.metrics["loss/total"] == pytest.approx(
        np.mean(importance_weights * targets**2 / 2)
    )
    weights[[0, 3]] += 0.1 * np.mean(importance_weights * targets)
    np.testing.assert_allclose(output.state.policy.network.vector, weights, rtol=1e-6)
    np.testing.assert_allclose(
        output.state.learner.target_network.vector, 0.75 * target_weights + 0.25 * weights, 1e-6
    )


def test_n_step_target_stops_at_the_episode_end_and_uses_the_bootstrap_mask():
    batch = make_windows(
        [[1, 2, 4, 99]] * 3, [3, 2, 2], [False, False, True], [[1, 1, 1], [1, 1, 0], [1, 1, 1]]
    )
    options = DQN(**PLAIN_DQN_OPTIONS | {"n_step": 3, "value_loss": "huber"})
    output = update_once(options, batch, [0] * 6, [1, 2, 4, 0, 0, 0])
    # 1 + 2 / 2 + 4 / 4 + 16 / 8; truncated at observation 3, with Q = 6; and terminated.
    np.testing.assert_allclose(output.errors, [5, 2 + 6 / 4, 2])
    assert output.metrics["loss/total"] == pytest.approx((4.5 + 3 + 1.5) / 3)


@pytest.mark.parametrize(("temperature", "penalty"), [(0.5, 0.5 * np.log(4)), (2.0, 1.0)])
def test_munchausen_target_has_the_clipped_log_policy_and_the_soft_value(temperature, penalty):
    options = {"munchausen": True, "munchausen_temperature": temperature, "munchausen_weight": 0.5}
    # The policy is (1, 1, 2) / 4 at observation 1, and proportional to (1, 2, 5) at observation 2.
    biases, target_biases = (temperature * np.log(x) for x in ([1, 1, 2], [1, 2, 5]))
    output = update_once(
        DQN(**PLAIN_DQN_OPTIONS | options),
        ONE_STEP_WINDOWS,
        [0, 0, 0, *biases],
        [0, 0, 0, *target_biases],
    )
    soft_values = temperature * np.log([1 + 2 + 5, 1 + 2, 1])
    np.testing.assert_allclose(output.errors, 1 - 0.5 * penalty + 0.5 * soft_values, rtol=1e-5)


@pytest.mark.parametrize("munchausen", [False, True])
def test_distributional_target_is_the_projected_distribution(munchausen):
    options = PLAIN_DQN_OPTIONS | {"distributional": True, "atoms": 3}
    # Over the atoms (-5, 0, 5), the actions' means are 0, 0 and 3.5.
    probabilities = [[0.1, 0.8, 0.1], [0.5, 1e-9, 0.5], [0.1, 0.1, 0.8]]
    # 1 + atoms / 2 is (-1.5, 1, 3.5). Each row divides one of them between its two neighbours.
    projection = np.array([[0.3, 0.7, 0], [0, 0.8, 0.2], [0, 0.3, 0.7]])
    masked_target = np.array(probabilities[0]) @ projection
    if munchausen:
        options |= {"munchausen": True, "munchausen_temperature": 0.1, "munchausen_weight": 0}
        # Actions 0 and 1 are mixed equally, and the entropy bonus shifts each atom.
        shifted_projection = projection + 0.5 * 0.1 * np.log(2) / 5 * np.array(
            [[-1, 1, 0], [0, -1, 1], [0, -1, 1]]
        )
        masked_target = np.array([0.3, 0.4, 0.3]) @ shifted_projection
    else:
        probabilities[1] = [0.6, 0.1, 0.3]
    targets = np.stack([probabilities[2] @ projection, masked_target, projection[1]])
    prediction = np.array([0.2, 0.3, 0.5])
    output = update_once(
        DQN(**options),
        ONE_STEP_WINDOWS,
        [0] * 9 + [*np.log(prediction)] + [0] * 6,
        [0] * 9 + [*np.log(probabilities).ravel()],
    )
    np.testing.assert_allclose(output.errors, -targets @ np.log(prediction), rtol=1e-5)


def test_pqn_update_uses_masked_lambda_returns():
    def make_column(*values):
        return np.array(values)[:, None]

    # Q(x) = (0, x, 2 x). Step 1 is truncated, step 3 terminates, and step 4 ends the rollout.
    next_mask = np.bool_([[1, 1, 0], [1, 1, 1], [1, 1, 1], [0, 0, 0], [1, 1, 1]])[:, None]
    batch = Transition(
        observation=np.ones((5, 1, 1), np.float32),
        action_mask=np.ones((5, 1, 3), bool),
        action=make_column(0, 0, 0, 0, 0),
        extras=QExtras(np.zeros((5, 1))),
        player=None,
        reward=make_column(1.0, 2, 3, 4, 5),
        terminated=make_column(False, False, False, True, False),
        truncated=make_column(False, True, False, False, False),
        next_observation=make_column(8.0, 2, 6, 9, 1)[..., None],
        next_player=None,
        next_action_mask=next_mask,
    )
    options = PQN(**LINEAR_OPTIONS, q_lambda=0.25, epochs=1, rollout_steps=5)
    output = update_once(options, batch, [0, 1, 2, 0, 0, 0])
    targets = np.array([1 + (0.75 * 8 + 0.25 * 4) / 2, 4, 3 + (0.75 * 12 + 0.25 * 4) / 2, 4, 6])
    assert output.metrics["loss/total"] == pytest.approx(np.mean(targets**2) / 2)
    step = 0.1 * targets.mean()
    np.testing.assert_allclose(output.state.policy.network.vector, [step, 1, 2, step, 0, 0], 1e-6)


def test_duelling_q_value_is_the_state_value_plus_the_centred_advantage():
    layout = DQN(hidden_sizes=(), duelling=True).build(SPEC).q_policy.layout
    network = layout.unflatten_parameters(np.float32([5, 1, 2, 6, 0, 0, 0, 0]))
    assert network(jnp.full((1, 1), 2.0)).ravel().tolist() == [6, 8, 16]


def test_noisy_layer_equals_a_layer_with_perturbed_weights():
    weight, bias, weight_std, bias_std, noise, x = (
        np.float32(np.random.default_rng(seed).normal(size=shape))
        for seed, shape in enumerate([(2, 3), (2, 1), (2, 3), (2, 1), (5, 1), (3, 4)])
    )
    scale = fill_with(NoiseScale(3, 2, 0.5), weight_std, bias_std)
    actual = scale.apply_noisy_layer(fill_with(Linear(3, 2), weight, bias), noise, x)
    expected = (weight + weight_std * (noise[3:] @ noise[:3].T)) @ x + bias + bias_std * noise[3:]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_rescaling_is_an_affine_map_of_the_q_values():
    layout = DQN(hidden_sizes=(4,), duelling=True, noisy=True).build(SPEC).q_policy.layout

    @jax.jit
    def compute_outputs():
        parameters = layout.init(KEY)
        rescaled_parameters = rescale_q_values(layout, parameters, 3.0, -2.0)
        networks = map(layout.unflatten_parameters, (parameters, rescaled_parameters))
        return [x(jnp.float32([[1], [-2]]), x.sample_noise(KEY, 2)) for x in networks]

    outputs, rescaled_outputs = compute_outputs()
    np.testing.assert_allclose(rescaled_outputs, 3 * outputs - 2, atol=1e-5)


def test_epsilon_is_1_in_the_warm_up_and_then_falls_linearly():
    options = EpsilonGreedyOptions(initial_epsilon=0.5, final_epsilon=0.1, epsilon_steps=100)
    epsilons = EpsilonGreedy(options, 3, 20).compute_epsilon(jnp.array([19, 20, 70, 2**31 - 1]))
    np.testing.assert_allclose(epsilons, [1, 0.5, 0.3, 0.1], rtol=1e-6)


def test_dataset_counts_towards_the_warm_up_but_not_towards_epsilon_steps():
    agent = DQN(**PLAIN_DQN_OPTIONS, warmup_steps=400).build(SPEC)
    observation, mask = np.zeros((300, 1, 1), np.float32), np.ones((300, 1, 3), bool)
    indices, reward, done = (np.zeros((300, 1), dtype) for dtype in (np.int32, np.float32, bool))
    dataset = Transition(
        observation, mask, indices, None, indices, reward, done, done, observation, None
    )

    @jax.jit
    @jax.vmap
    def count_steps(previous_steps):
        policy = agent.init_policy(KEY)._replace(steps=previous_steps)
        state = AgentState(policy, agent.init_learner(policy, KEY))
        return agent.observe(state, jax.tree.map(jnp.asarray, dataset)).policy.steps

    assert count_steps(np.int32([0, 200, 500])).tolist() == [300, 400, 500]


@pytest.mark.parametrize("max_random_repeat", [1, 8])
def test_the_fraction_epsilon_of_actions_is_random_and_all_are_legal(max_random_repeat):
    options = EpsilonGreedyOptions(
        initial_epsilon=0.3, final_epsilon=0.3, max_random_repeat=max_random_repeat
    )
    exploration, q_values = EpsilonGreedy(options, 5), jnp.tile(jnp.arange(5.0)[:, None], (1, 500))

    def take_step(state, inputs):
        # Action 4 is never legal, and actions 0 and 1 are legal in alternate steps.
        mask = jnp.array([inputs[1] == 0, inputs[1] == 1, True, True, False])
        masks = jnp.broadcast_to(mask[:, None], q_values.shape)
        actions, state = exploration.sample_actions(q_values, masks, state, jnp.int32(0), inputs[0])
        return state, actions

    inputs = jax.random.split(KEY, 100), np.arange(100) % 2
    actions = np.asarray(jax.lax.scan(take_step, exploration.init_state(500), inputs)[1])[20:]
    for parity, expected in enumerate([[0.1, 0, 0.1, 0.8, 0], [0, 0.1, 0.1, 0.8, 0]]):
        counts = np.bincount(actions[parity::2].ravel(), minlength=5)
        np.testing.assert_allclose(counts / counts.sum(), expected, rtol=0.12)
    repeat_probability = (actions[1:][actions[:-1] == 2] == 2).mean()
    assert repeat_probability < 0.13 if max_random_repeat == 1 else repeat_probability > 0.4


def test_joint_actions_are_legal_only_if_every_component_is():
    actions = JointActions(ActionCodec(spaces.MultiDiscrete([2, 3])), "DQN")
    mask = actions.expand_mask(np.bool_([[0, 1, 1, 0, 1]]))
    assert mask.tolist() == [[False, False, False, True, False, True]]
    assert (action := actions.decode_indices(jnp.array([5, 1]))).tolist() == [[1, 2], [0, 1]]
    assert actions.encode_one_hot(action).argmax(1).tolist() == [5, 1]


@pytest.mark.parametrize("options_class", [DQN, PQN])
@pytest.mark.parametrize(
    ("action_space", "message"),
    [
        (BOX, "QN requires discrete actions, got Box.*; use sac$"),
        (spaces.Box(-np.inf, np.inf, (1,)), "requires discrete actions.*; use ppo$"),
        (spaces.Tuple([BOX, spaces.Discrete(2)]), "requires discrete actions.*; use ppo$"),
        (spaces.MultiBinary(13), "at most 4,096 joint actions.* has 8,192; use ppo$"),
    ],
)
def test_unsupported_actions_name_the_algorithm_to_use(options_class, action_space, message):
    with pytest.raises(UsageError, match=message):
        options_class().build(Spec(observation_space=BOX, action_space=action_space))


def test_an_algorithm_for_continuous_actions_suggests_dqn():
    with pytest.raises(UsageError, match="use ppo, dqn or sac"):
        DDPG().build(SPEC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noisy": True, "final_epsilon": 0.3}, "final_epsilon has no effect when noisy is set"),
        ({"noise_scale": 0.1}, "noise_scale has no effect unless noisy is set"),
        ({"atoms": 11}, "atoms has no effect unless distributional is set"),
        ({"distributional": True, "value_loss": "huber"}, "no effect when distributional is set"),
        ({"munchausen": False, "munchausen_weight": 0.1}, "no effect unless munchausen is set"),
    ],
)
def test_inactive_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        DQN(**options)


def test_layer_norm_applies_to_an_image_encoder_and_is_otherwise_inactive_without_hidden_layers():
    image_spec = Spec(observation_space=spaces.Box(0, 1, (8, 8, 1)), action_space=SPEC.action_space)
    shapes = dict(PQN(hidden_sizes=()).build(image_spec).q_policy.layout.shapes)
    assert shapes["encoder/images/0/norm/scale"] == (128, 1)
    options = PQN(hidden_sizes=(), layer_norm=False)
    assert not list(options.find_inactive_options(image_spec))
    (error,) = options.find_inactive_options(SPEC)
    assert "layer_norm has no effect without hidden layers" in str(error)


def test_atari_preset_acts_on_the_learner_device_and_stores_under_1_gb_per_100_000_steps():
    with EnvFactory("ALE/Pong-v5", {}) as env_factory:
        spec = env_factory.spec
    config = RunConfig.from_options("dqn", "ALE/Pong-v5", {}, use_preset=True, spec=spec)
    agent, num_envs = config.algorithm.build(spec), config.run_options.num_envs
    assert agent.schedule(num_envs).rollout_steps < MIN_ROLLOUT_STEPS
    make_array = functools.partial(np.zeros, (1, num_envs))
    observation = np.zeros((1, num_envs, spec.observations.width), spec.observations.dtype)
    mask, indices = np.ones((1, num_envs, spec.action_space.n), bool), make_array(np.int32)
    reward, done = make_array(np.float32), make_array(bool)
    trajectory = Transition(
        observation, mask, indices, QExtras(reward), indices, reward, done, done, observation, None
    )
    sampling = agent.schedule(num_envs).sampling
    replay = jax.eval_shape(ReplayBuffer(trajectory, sampling, spec.frames).init)
    assert 84 * 84 < count_bytes(replay) / sampling.replay_size < 10**9 / 100_000
