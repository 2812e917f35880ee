"""pi-IW and pi-HIW against hand-computed values and a reference network."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import plywise
from plywise.agents.width.agent import SearchTargets
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.envs.factory import EnvFactory
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.windows import ReplayRecord, Windows
from plywise.search import IW, Reached

KEY = jax.random.key(0)
SCALAR_SPEC = Spec(observation_space=spaces.Box(-9, 9, (1,)), action_space=spaces.Discrete(3))


def make_search_tree(*children, value):
    """Returns a tree with one (reward, value, node_count) child per action but the last."""
    search = IW(len(children) + 1, discount=1.0)
    search.start(Reached(0, [0], value=value))
    for action, (reward, leaf_value, node_count) in enumerate(children):
        node = search.add_child(search.root, action, Reached(0, [0], reward, value=leaf_value))
        for _ in range(node_count - 1):
            node = search.add_child(node, 0, Reached(0, [0], value=leaf_value))
    return search


def sample_action_selection(options, search, reward_scale=1.0):
    agent = options.build(SCALAR_SPEC)
    actions, search_targets = zip(
        *(agent.select_action(search, reward_scale) for _ in range(3000)), strict=True
    )
    return np.bincount(actions, minlength=3) / 3000, search_targets[0].policy


def test_without_a_value_head_ties_share_the_target_and_actions_follow_it():
    search = make_search_tree((1, 0, 1), (1, 0, 5), value=9)
    frequencies, target = sample_action_selection(plywise.PiIW(value_head="none"), search)
    assert target.tolist() == [0.5, 0.5, 0]
    assert frequencies == pytest.approx(target, abs=0.03)


def test_with_a_value_head_an_unexpanded_action_is_in_the_target_but_never_selected():
    search = make_search_tree((1, 1, 1), (0, 0, 3), value=4)
    frequencies, target = sample_action_selection(
        plywise.PiIW(target_temperature=1), search, reward_scale=2.0
    )
    # Returns 2, 0 and 4, at a temperature of 2. Action selection adds the subtree sizes 1 and 3.
    assert target == pytest.approx(np.exp([1, 0, 2]) / np.exp([1, 0, 2]).sum())
    assert frequencies == pytest.approx([1 / (1 + math.e), math.e / (1 + math.e), 0], abs=0.03)
    options = plywise.PiIW(target_temperature=1, value_untried=False, size_weight=0)
    frequencies, target = sample_action_selection(options, search, reward_scale=2.0)
    assert target == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e), 0])
    assert frequencies == pytest.approx(target, abs=0.03)


@pytest.mark.slow
def test_value_targets_bootstrap_only_for_non_terminated_episodes():
    # Three episodes: terminated, truncated and in progress. The observation is the step index.
    def make_column(*values, dtype=np.float32):
        return np.array(values, dtype)[:, None]

    transitions = Transition(
        observation=make_column(*range(6))[..., None],
        action_mask=np.ones((6, 1, 3), bool),
        action=make_column(*[0] * 6, dtype=np.int32),
        extras=SearchTargets(np.zeros((6, 1, 3), np.float32), make_column(99, 99, 99, 8, 16, 32)),
        player=None,
        reward=make_column(1, 2, 4, 2, 1, 1),
        terminated=make_column(0, 1, 0, 0, 0, 0, dtype=bool),
        truncated=make_column(0, 0, 0, 1, 0, 0, dtype=bool),
        next_observation=np.full((6, 1, 1), -1, np.float32),
        next_player=None,
        next_action_mask=np.ones((6, 1, 3), bool),
    )
    agent = plywise.PiIW(discount=0.5, replay_size=16, batch_size=200).build(SCALAR_SPEC)
    buffer = ReplayBuffer(transitions, agent.schedule(1).sampling)
    batch, _ = buffer.sample(buffer.add(buffer.init(), transitions), KEY)
    actual = dict(
        zip(batch.rows.observation.ravel().tolist(), agent.compute_returns(batch), strict=True)
    )
    del actual[-1]
    assert actual == {0: 1 + 1, 1: 2, 2: 4 + 1 + 2, 3: 2 + 4, 4: 1 + 8, 5: 1 + 16}


@pytest.mark.slow
def test_loss_and_clipped_update_match_hand_computed_values():
    options = {"hidden_sizes": [2], "l2": 0.1, "value_weight": 3, "reward_scale": 0.5}
    agent = plywise.PiIW(**options, optimizer="sgd", learning_rate=1, max_gradient_norm=0.01).build(
        SCALAR_SPEC
    )
    policy = agent.init_policy(KEY)
    rows = ReplayRecord(
        observation=jnp.ones((3, 1, 1)),
        action=jnp.zeros((3, 1), int),
        extras=SearchTargets(
            jnp.array([[[1.0, 0, 0]], [[0.5, 0.5, 0]], [[0, 0, 1]]]), jnp.zeros((3, 1))
        ),
        reward=jnp.array([[2.0], [4.0], [100.0]]),
        terminated=jnp.ones((3, 1), bool),
        final=jnp.array([[False], [False], [True]]),
        action_mask=jnp.array([[[1, 1, 1]], [[1, 1, 0]], [[1, 1, 1]]], bool),
    )
    state = AgentState(policy, agent.init_learner(policy, KEY))
    next_state, metrics, *_ = agent.learn(
        state, Windows(rows, jnp.ones(3, int), jnp.ones(3, bool)), KEY
    )
    # The heads are zero-initialised. The last row is a final observation, and has zero weight.
    loss_terms = {
        "loss/policy": (math.log(3) + math.log(2)) / 2,
        "loss/value": 3 * (0.5 * 1**2 + 0.5 * 2**2) / 2,
        "loss/regularisation": 0.05 * float(policy.weights.vector @ policy.weights.vector),
    }
    expected = loss_terms | {"loss/total": sum(loss_terms.values()), "learner/value_error": 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert metrics["learner/gradient_norm"] > 1
    assert jnp.linalg.norm(
        next_state.policy.weights.vector - policy.weights.vector
    ) == pytest.approx(0.01, rel=1e-3)


def get_maze_spec(name):
    with EnvFactory(f"maze/{name}", {}) as envs:
        return envs.spec


@pytest.mark.slow
def test_network_is_two_strided_convolutions_and_a_dense_layer():
    agent = plywise.PiIW().build(get_maze_spec("open"))
    policy = agent.init_policy(KEY)
    images = np.random.default_rng(0).integers(10, size=(2, 84, 84, 3)).astype(np.uint8)
    outputs = agent.get_activations(policy, images.reshape(2, -1))
    layers, x = (
        agent.layout.unflatten_parameters(policy.weights).hidden,
        images.astype(np.float32),
    )
    for name, stride, shape in (
        ("convolution_1", 4, (20, 20, 16)),
        ("convolution_2", 2, (9, 9, 32)),
    ):
        kernel = layers[name].weight.reshape(2, 2, stride, stride, -1, shape[-1]).swapaxes(1, 2)
        kernel = kernel.reshape(2 * stride, 2 * stride, -1, shape[-1])
        layouts = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, layouts)
        x = jax.nn.relu(x)
        assert x.shape[1:] == shape
        np.testing.assert_allclose(outputs[name], x, atol=1e-3)
    x = jax.nn.relu(x.reshape(2, -1) @ layers["dense_1"].weight.T)
    np.testing.assert_allclose(outputs["features"], x, atol=1e-3)


def test_basic_features_are_cells_and_abstract_features_are_tiles():
    maze, spec = plywise.Maze("four-rooms"), get_maze_spec("four-rooms")
    images = np.array([maze.reset()[0], maze.step(1)[0], maze.step(4)[0]])
    agent = plywise.PiHIW(features="basic").build(spec)
    network_output = agent.evaluate_states(
        agent.unpack_policy(agent.init_policy(KEY)), images.reshape(3, -1)
    )
    cells = np.asarray(network_output.features[0]).reshape(20, 20)
    map_cells = np.array([list(row) for row in maze.map.rows])
    assert len({*zip(cells.ravel(), map_cells.ravel(), strict=True)}) == len(np.unique(cells)) == 5
    assert (network_output.features[0] != network_output.features[1]).sum() == 2
    grey_levels = (images @ [0.299, 0.587, 0.114]).reshape(3, 2, 42, 2, 42).mean((2, 4))
    assert network_output.abstract_features.tolist() == np.floor(grey_levels).reshape(3, 4).tolist()
