"""One update of each offline algorithm, checked against hand-computed values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from offline_datasets import VECTOR_SPEC, make_dataset

from plywise import BC, IQL, TD3BC, UsageError
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.datasets.dataset import load_dataset
from plywise.replay.dataset_replay import DatasetSampler, make_dataset_storage, pack_dataset

KEY = jax.random.key(0)
LINEAR_OPTIONS = {"hidden_sizes": (), "normalise_observations": False, "discount": 0.5}
LINEAR_OPTIONS |= {"optimizer": "sgd", "learning_rate": 1.0}
CRITIC_OPTIONS = LINEAR_OPTIONS | {"reward_scale": 1.0, "n_step": 1, "target_rate": 0.25}
DATA = make_dataset(
    [([1.0], [0.5], 1.0, [2.0], False, False), ([2.0], [-0.5], 2.0, [50.0], True, False)]
)
CRITICS = [1, 2, 2, 0, 0, 0]
"""Q1 = s + 2a and Q2 = 2s, so the logged actions have Q1 = (2, 1) and Q2 = (2, 4)."""


def prepare_update(options, data=DATA, spec=VECTOR_SPEC):
    """Returns the agent, its initial state, and a batch of all transitions in `data`."""
    agent = options.build(spec)
    rows, layout, slots = pack_dataset(load_dataset(data, spec))

    @jax.jit
    def init_inputs(storage):
        policy = agent.init_policy(KEY)
        batch = DatasetSampler(layout, agent.schedule(1).sampling).read_windows(storage, slots)
        return AgentState(policy, agent.init_learner(policy, KEY)), batch

    return agent, *init_inputs(make_dataset_storage(rows))


def set_values(parameters, values):
    assert parameters.vector.shape == (len(values),)
    return parameters.replace_vector(jnp.float32(values))


def set_critics(learner):
    parameters = set_values(learner.critics.parameters, CRITICS)
    critics = learner.critics._replace(parameters=parameters, target_parameters=parameters)
    return learner._replace(critics=critics)


def test_bc_loss_renormalises_over_the_legal_actions():
    spec = Spec(observation_space=VECTOR_SPEC.observation_space, action_space=spaces.Discrete(3))
    masks = np.array([[1, 1, 1], [1, 1, 0]], bool)
    data = DATA | {"actions": [2, 0], "action_masks": masks, "next_action_masks": masks[::-1]}
    agent, (policy, learner), batch = prepare_update(BC(**LINEAR_OPTIONS), data, spec)
    policy = policy._replace(actor=set_values(policy.actor, [0, 0, 0, *np.log([1, 3, 4])]))
    metrics = jax.jit(agent.learn)(AgentState(policy, learner), batch, KEY).metrics
    # The logged actions have the probabilities 4 / 8 and 1 / 4. Only the first is the mode.
    assert metrics["loss/actor"] == pytest.approx((math.log(2) + math.log(4)) / 2)
    assert metrics["learner/action_accuracy"] == 0.5


def test_iql_losses_and_target_update():
    options = IQL(**CRITIC_OPTIONS, expectile=0.7, inverse_temperature=math.log(2), max_weight=1.5)
    agent, (policy, learner), batch = prepare_update(options)
    # The policy is N(0.5, 1), and V = 1.5 s - 0.5 = (1, 2.5).
    policy = policy._replace(actor=set_values(policy.actor, [0, math.atanh(0.5), 0]))
    learner = set_critics(learner)._replace(value=set_values(learner.value, [1.5, -0.5]))
    state, metrics, *_ = jax.jit(agent.learn)(AgentState(policy, learner), batch, KEY)
    # The advantages are min(Q1, Q2) - V = (1, -1.5).
    assert metrics["loss/value"] == pytest.approx((0.7 * 1 + 0.3 * 1.5**2) / 2)
    # The targets are 1 + 0.5 * 2.5 = 2.25 and, at the termination, 2.
    assert metrics["loss/critics"] == pytest.approx((0.25**2 + 1 + 0.25**2 + 4) / 4)
    # Standardised advantages of 1 and -1 give the weights min(2, 1.5) and 0.5.
    constant = 0.5 * math.log(2 * math.pi)
    assert metrics["loss/actor"] == pytest.approx((1.5 * constant + 0.5 * (constant + 0.5)) / 2)
    # The bias of Q1 moves by its mean error, (0.25 + 1) / 2, and its target by a quarter of that.
    critics = state.learner.critics
    assert critics.parameters.vector[4] == pytest.approx(0.625)
    assert critics.target_parameters.vector[4] == pytest.approx(0.625 / 4)


def test_td3_bc_losses_gradient_and_policy_delay():
    options = TD3BC(**CRITIC_OPTIONS, target_noise=0, bc_weight=0.1, policy_delay=2)
    agent, (policy, learner), batch = prepare_update(options)
    policy = policy._replace(actor=set_values(policy.actor, [0, math.atanh(0.5)]))
    learner, learn = set_critics(learner)._replace(target_actor=policy.actor), jax.jit(agent.learn)
    state, metrics, *_ = learn(AgentState(policy, learner), batch, KEY)
    # The action 0.5 has min(Q1, Q2) = (2, 3), so the targets are 1 + 0.5 * 3 = 2.5 and 2.
    assert metrics["loss/critics"] == pytest.approx((0.5**2 + 1 + 0.5**2 + 4) / 4)
    assert metrics["loss/actor"] == pytest.approx(0.1 * (0 + 1) / 2 - 1)
    # The gradient of the bias is tanh' * (0.1 * 2 * mean error - dQ/da / mean |Q|).
    gradient = 0.75 * (0.1 * 2 * 0.5 - 2 / 2.5)
    assert state.policy.actor.vector[1] == pytest.approx(math.atanh(0.5) - gradient)

    next_state, skipped_metrics, *_ = learn(state, batch, KEY)
    np.testing.assert_array_equal(next_state.policy.actor.vector, state.policy.actor.vector)
    assert skipped_metrics["learner/action_mse"] == pytest.approx(0.5)
    # Held-out metrics describe the current actor, even if the next update would skip it.
    assert jax.jit(agent.compute_metrics)(state, batch, KEY)["learner/action_mse"] > 0.6


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))])
def test_td3_bc_names_iql_for_other_actions(action_space):
    spec = Spec(observation_space=VECTOR_SPEC.observation_space, action_space=action_space)
    with pytest.raises(
        UsageError, match=r"requires continuous actions with finite bounds.*use iql"
    ):
        TD3BC().build(spec)


def test_offline_algorithms_have_no_option_of_online_collection():
    shared_names = {"discount", "optimizer", "learning_rate", "learning_rate_half_life"}
    shared_names |= {"min_learning_rate_fraction", "max_gradient_norm", "batch_size"}
    shared_names |= {"image_layout", "network", "hidden_sizes", "activation"}
    shared_names |= {"normalise_observations", "recurrent", "memory_size", "sequence_length"}
    assert set(BC.get_names()) == shared_names | {"burn_in"}
    critic_names = {"reward_scale", "n_step", "target_rate", "target_period", "critics"}
    critic_names |= {"critic_layer_norm", *BC.get_names()}
    assert set(IQL.get_names()) - critic_names == {"expectile", "inverse_temperature", "max_weight"}
