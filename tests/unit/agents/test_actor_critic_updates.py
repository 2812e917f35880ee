"""One update of each actor-critic algorithm, checked against hand-computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from plywise import A2C, DDPG, PPO, SAC, TD3, UsageError
from plywise.agents.on_policy.minibatches import Minibatch, TrainingSamples
from plywise.agents.on_policy.state import PolicyExtras
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.windows import ReplayRecord, Windows

KEY = jax.random.key(0)
BOX = spaces.Box(-1, 1, (1,))
LINEAR_OPTIONS = {"hidden_sizes": (), "discount": 0.5, "max_gradient_norm": None}


def build_agent(options, action_space):
    agent = options.build(Spec(observation_space=BOX, action_space=action_space))

    @jax.jit
    def init_state():
        policy = agent.init_policy(KEY)
        return AgentState(policy, agent.init_learner(policy, KEY))

    return agent, init_state()


def select_metrics(metrics, names):
    return {name: float(metrics[name]) for name in names}


def make_trajectory():
    """Returns a trajectory with observations 1, 2 and 3, whose second step is truncated at 10."""

    def make_column(*values):
        return jnp.array(values)[:, None]

    observation, action_mask = make_column(1.0, 2, 3)[..., None], jnp.ones((3, 1, 2), bool)
    extras = PolicyExtras(
        jnp.zeros((3, 1, 0)), jnp.full((3, 1), np.log(0.5)), observation[..., 0], (None,), None
    )
    done_flags = make_column(False, False, False), make_column(False, True, False)
    next_observation = make_column(2.0, 10, 4)[..., None]
    return Transition(
        observation,
        action_mask,
        make_column(0, 1, 0),
        extras,
        None,
        make_column(1.0, 1, 1),
        *done_flags,
        next_observation,
        None,
    )


def set_identity_value_function(state):
    # Weights, then biases, of the actor's two logits and of the critic's two outputs.
    return state._replace(
        policy=state.policy._replace(
            networks=(state.policy.networks[0].replace_vector(jnp.float32([0, 0, 1, 0] + [0] * 4)),)
        )
    )


def test_a2c_update_matches_hand_computation():
    options = {"normalise_advantages": False, "advantage_limit": 2.5, "entropy_weight": 0.1}
    options |= {
        "gae_lambda": 0.5,
        "value_targets": "n-step",
        "value_weight": 2,
        "value_loss": "huber",
    }
    algorithm = A2C(optimizer=optax.sgd(1.0), reward_scale=1, **options | LINEAR_OPTIONS)
    agent, state = build_agent(algorithm, spaces.Discrete(2))
    next_state, metrics, *_ = jax.jit(agent.learn)(
        set_identity_value_function(state), make_trajectory(), KEY
    )
    # The TD errors are 1 + 1 - 1, 1 + 5 - 2 and 1 + 2 - 3. So the advantages are 2, 4 and 0, or 2,
    # 2.5 and 0 after clipping, and the n-step returns are 4, 6 and 3.
    expected = {
        "learner/advantage": 2,
        "learner/value": 2,
        "learner/return": 13 / 3,
        "learner/explained_variance": 1 - np.var([3, 4, 0]) / np.var([4, 6, 3]),
        "loss/policy": 1.5 * np.log(2),
        "loss/value": 2 * (2.5 + 3.5 + 0) / 3,
        "loss/entropy": -0.1 * np.log(2),
        "loss/total": 4 + 1.4 * np.log(2),
    }
    assert select_metrics(metrics, expected) == pytest.approx(expected, rel=1e-5)
    # The first logit's weight changes by the mean of advantage * (is_taken - 0.5) * observation.
    assert next_state.policy.networks[0].vector[0] == pytest.approx((2 * 0.5 - 2.5 * 0.5 * 2) / 3)


@pytest.mark.slow
def test_advantages_are_normalised_before_clipping_and_rescaling_preserves_values():
    agent, state = build_agent(
        A2C(gae_lambda=0.5, advantage_limit=1, **LINEAR_OPTIONS), spaces.Discrete(2)
    )
    state, transitions = set_identity_value_function(state), make_trajectory()
    (policy, _), samples, _ = jax.jit(agent.prepare_samples)(state, transitions)
    np.testing.assert_allclose(samples.advantage.ravel(), [0, 1, -1], atol=1e-5)
    assert (policy.scale.mean, policy.scale.variance) == pytest.approx((4, 2))
    np.testing.assert_allclose(
        samples.value_target.ravel(), np.array([-1, 2, -1]) / 2**0.5, rtol=1e-5
    )
    np.testing.assert_allclose(
        jax.jit(agent.compute_values)(policy, transitions)[1].ravel(), [2, 10, 4], 1e-5
    )


@pytest.mark.parametrize("reward_scale", ["auto", 0.5])
def test_value_bias_absorbs_the_mean_error_after_the_advantages_are_computed(reward_scale):
    options = PPO(gae_lambda=0.5, reward_scale=reward_scale, **LINEAR_OPTIONS)
    agent, state = build_agent(options, spaces.Discrete(2))
    state, transitions = set_identity_value_function(state), make_trajectory()
    state = state._replace(
        policy=state.policy._replace(
            scale=state.policy.scale._replace(rollouts=jnp.float32(1), variance=jnp.float32(1))
        )
    )

    @jax.jit
    def compute_new_values():
        (policy, _), _, metrics = agent.prepare_samples(state, transitions)
        return agent.compute_values(policy, transitions)[1], metrics["learner/advantage"]

    next_values, mean_advantage = compute_new_values()
    # The advantages are 2, 4 and 0. The critic is evaluated at 10 and 4, and adds their mean.
    assert mean_advantage == pytest.approx(2)
    np.testing.assert_allclose(next_values.ravel()[1:], [12, 6], 1e-5)


def test_automatic_entropy_bonus_covers_only_the_discrete_actions():
    action_space = spaces.Tuple([spaces.Discrete(2), BOX])
    agent, state = build_agent(PPO(**LINEAR_OPTIONS), action_space)
    zeros = jnp.zeros(1)
    samples = TrainingSamples(
        jnp.ones((1, 2), bool), jnp.zeros((1, 1), int), zeros[:, None], zeros, zeros, zeros
    )
    batch = Minibatch(jnp.zeros((1, 1, 1)), samples, (None,))
    _, terms = jax.jit(lambda: agent.compute_loss(state.policy.networks[0], 0, state, batch, KEY))()
    gaussian_entropy = 0.5 * np.log(2 * np.pi * np.e * 0.5**2)
    assert terms["learner/entropy"] == pytest.approx(np.log(2) + gaussian_entropy)
    assert terms["loss/entropy"] == pytest.approx(-0.03 * np.log(2))


def test_entropy_target_rejects_a_bonus_but_accepts_the_stored_weight_of_zero():
    assert PPO(entropy="target", entropy_weight=0).entropy_weight == 0
    with pytest.raises(UsageError, match="entropy_weight has no effect unless entropy is bonus"):
        PPO(entropy="target", entropy_weight=0.01)


def test_ppo_clips_the_ratio_only_in_the_direction_of_the_advantage():
    ratios, advantage = jnp.float32([1.5, 1.5, 0.5, 0.5]), jnp.float32([1, -1, 1, -1])

    def compute_loss(log_probability):
        return PPO().compute_policy_loss(log_probability, jnp.zeros(4), advantage)["loss/policy"]

    np.testing.assert_allclose(compute_loss(jnp.log(ratios)), [-1.2, 1.5, -0.5, 0.8], rtol=1e-6)
    gradient = jax.grad(lambda x: compute_loss(x).sum())(jnp.log(ratios))
    np.testing.assert_allclose(gradient, [0, 1.5, -0.5, 0], rtol=1e-6)


def make_batch(action, action_mask, weight=(1.0, 1.0, 1.0)):
    """Returns three sequences from observation 1 to 2 with reward 1.

    The second terminates, and the third contains no valid transition.
    """
    rows = ReplayRecord(
        observation=jnp.tile(jnp.float32([[1], [2]]), (3, 1, 1)),
        action=jnp.broadcast_to(action, (3, 2, *action.shape)),
        extras=None,
        reward=jnp.ones((3, 2)),
        terminated=jnp.array([[False, False], [True, False], [False, False]]),
        final=None,
        action_mask=jnp.broadcast_to(action_mask, (3, *action_mask.shape)),
    )
    return Windows(rows, jnp.array([1, 1, 0]), None, None, jnp.float32(weight))


def set_weights(state, actor, critics, target_critics, target_actor=None):
    vectors = {"critics": critics, "target_critics": target_critics, "target_actor": target_actor}
    vectors = {
        name: x and getattr(state.learner, name).replace_vector(jnp.float32(x))
        for name, x in vectors.items()
    }
    return AgentState(
        state.policy._replace(actor=state.policy.actor.replace_vector(jnp.float32(actor))),
        state.learner._replace(**vectors),
    )


def test_ddpg_update_matches_hand_computation():
    options = {
        "value_weight": 3,
        "actor_weight": 2,
        "action_gradient_limit": 1.5,
        "target_rate": 0.25,
    }
    agent, state = build_agent(
        DDPG(optimizer=optax.sgd(1.0), reward_scale=2, **options | LINEAR_OPTIONS), BOX
    )
    # Q = s + 4 a and the actor outputs 0. The target critic is Q = 3 s + 2 a, and the target actor
    # outputs 0.5.
    state = set_weights(state, [0, 0], [1, 4, 0], [3, 2, 0], [0, np.arctanh(0.5)])
    batch = make_batch(jnp.float32([0.5]), jnp.ones((2, 0), bool), weight=(1, 0.5, 7))
    next_state, metrics, errors, _ = jax.jit(agent.learn)(state, batch, KEY)
    # The value is 3, and the targets are 2 + (6 + 1) / 2 and 2.
    assert errors.tolist() == pytest.approx([2.5, 1, 0])
    expected = {
        "loss/critics": 3 * (2.5**2 + 0.5) / 4,
        "loss/actor": -2 * 0.75,
        "learner/value": 1.5,
    }
    assert select_metrics(metrics, expected) == pytest.approx(expected)
    critic_update = 3 * (2.5 - 0.5) / 2 * np.array([1, 0.5, 1])
    np.testing.assert_allclose(
        next_state.learner.critics.vector, np.add([1, 4, 0], critic_update), rtol=1e-6
    )
    np.testing.assert_allclose(next_state.policy.actor.vector, 2 * 0.75 * 1.5, rtol=1e-6)
    target = 0.75 * np.array([3, 2, 0]) + 0.25 * next_state.learner.critics.vector
    np.testing.assert_allclose(next_state.learner.target_critics.vector, target, rtol=1e-6)


def test_td3_uses_the_minimum_target_clips_its_noise_and_delays_the_actor():
    options = {"target_noise": 1e6, "target_noise_limit": 0.25}
    agent, state = build_agent(
        TD3(optimizer=optax.sgd(0.1), reward_scale=1, **options | LINEAR_OPTIONS), BOX
    )
    # The first critic is Q = a, the second Q = -a, and their targets are 10 + 8 a and 20.
    state = set_weights(state, [0, 0], [0, 1, 0, -1, 0, 0], [0, 8, 0, 0, 10, 20], [0, 0])
    learn, batch = jax.jit(agent.learn), make_batch(jnp.zeros(1), jnp.ones((2, 0), bool))
    assert {float(learn(state, batch, jax.random.key(n)).errors[0]) for n in range(9)} == {5, 7}
    first_state = learn(state, batch, KEY).state
    second_state = learn(first_state, batch, KEY).state
    assert (
        first_state.policy.actor.vector.tolist()
        == second_state.policy.actor.vector.tolist()
        == pytest.approx([0.1, 0.1])
    )
    assert (
        first_state.learner.target_actor.vector.tolist()
        == [0, 0]
        != second_state.learner.target_actor.vector.tolist()
    )


def test_discrete_sac_update_matches_hand_computation():
    options = {"initial_temperature": 2, "temperature_learning_rate": 0.1, "entropy_share": 0.5}
    agent, state = build_agent(
        SAC(reward_scale=1, n_step=1, **options | LINEAR_OPTIONS), spaces.Discrete(3)
    )
    # A uniform actor and constant Q-values. Their means are 2.5, 3.5, 3 for the online critics and
    # 4.5, 6.5, 99 for the target critics.
    critics, targets = [0] * 6 + [1, 5, 3, 4, 2, 3], [0] * 6 + [2, 9, 99, 7, 4, 99]
    batch = make_batch(jnp.int32(1), jnp.array([[True, True, True], [True, True, False]]))
    next_state, metrics, *_ = jax.jit(agent.learn)(
        set_weights(state, [0] * 6, critics, targets), batch, KEY
    )
    target = 1 + 0.5 * (5.5 + 2 * np.log(2))
    expected = {
        "loss/critics": sum((value - y) ** 2 for value in (5, 2) for y in (target, 1)) / 4,
        "loss/actor": -(3 + 2 * np.log(3)),
        "learner/entropy_target": 0.5 * np.log(3),
    }
    assert select_metrics(metrics, expected) == pytest.approx(expected, rel=1e-5)
    assert next_state.learner.actor.temperature.log_value == pytest.approx(
        np.log(2) - 0.1, rel=1e-4
    )


@pytest.mark.slow
def test_continuous_sac_adds_entropy_to_the_target_and_the_actor_objective():
    agent, state = build_agent(
        SAC(reward_scale=1, n_step=1, initial_temperature=2, **LINEAR_OPTIONS), BOX
    )
    state = set_weights(state, [0] * 4, [0, 0, 0, 0, 5, 3], [0, 0, 0, 0, 9, 8])
    batch = make_batch(jnp.zeros(1), jnp.ones((2, 0), bool))
    batch = jax.tree.map(lambda x: x[:1].repeat(20_000, 0), batch)
    _, metrics, errors, _ = jax.jit(agent.learn)(state, batch, KEY)
    # The tanh of a standard normal has an entropy of 0.670, by quadrature.
    assert errors.mean() == pytest.approx(1 + 0.5 * (8 + 2 * 0.670) - 4, abs=0.02)
    assert metrics["loss/actor"] == pytest.approx(-(3 + 2 * 0.670), abs=0.02)
    assert metrics["learner/entropy_target"] == pytest.approx(-1, abs=1e-3)


def test_recurrent_sample_weights_sum_equally_for_each_episode_step():
    agent, _ = build_agent(DDPG(recurrent=True, sequence_length=3, burn_in=2), BOX)
    # The four sequences of a four-step episode.
    rows = ReplayRecord(*[jnp.zeros((4, 6), bool)] * 7)
    burn_in_mask = jnp.array([[0, 0], [0, 1], [1, 1], [1, 1]], bool)
    sample_weight = agent._reader.read_transitions(
        Windows(rows, jnp.array([3, 3, 2, 1]), None, burn_in_mask, jnp.ones(4))
    ).sample_weight
    step_indices = np.add.outer(range(3), range(4)).ravel()
    np.testing.assert_allclose(
        np.bincount(step_indices, sample_weight), [0.25] * 4 + [0, 0], atol=1e-6
    )


def test_reward_rescaling_preserves_critic_values():
    agent, state = build_agent(DDPG(**LINEAR_OPTIONS), BOX)
    state = set_weights(state, [0, 0], [1, 4, 2], [3, 2, 0], [0, 0])
    state = state._replace(learner=state.learner._replace(updates=jnp.int32(1)))
    for reward in (1, 7):
        transitions = Transition(*[jnp.zeros((1, 1, 1))] * 10)
        transitions = transitions._replace(
            reward=jnp.float32([[reward]]), terminated=jnp.bool_([[0]])
        )
        state = jax.jit(agent.observe)(state, transitions)
    assert agent.reward_scaler.get_transform(
        state.learner.reward_statistics
    ).scale == pytest.approx(5)
    np.testing.assert_allclose(state.learner.critics.vector * 5, [1, 4, 2], rtol=1e-6)
    np.testing.assert_allclose(state.learner.target_critics.vector * 5, [3, 2, 0], rtol=1e-6)


@pytest.mark.parametrize(("noise_options", "autocorrelation"), [({}, 0), ({"noise": "ou"}, 0.85)])
def test_exploration_noise_is_centred_on_the_action_and_independent_per_env(
    noise_options, autocorrelation
):
    agent, state = build_agent(
        DDPG(warmup_steps=0, noise_scale=0.05, **noise_options | LINEAR_OPTIONS), BOX
    )
    policy = state.policy._replace(
        actor=state.policy.actor.replace_vector(jnp.float32([0, np.arctanh(0.5)]))
    )
    inputs, carry = (jnp.zeros((9000, 1)), jnp.zeros((9000, 0), bool)), agent.init_carry(9000)
    act = jax.jit(lambda carry, key: agent.act(policy, carry, *inputs, key, explore=True))
    first_action, carry, _ = act(carry, KEY)
    second_action = act(carry, jax.random.key(1)).action
    assert (first_action.mean(), first_action.std()) == pytest.approx((0.5, 0.05), abs=0.002)
    assert np.polyfit(first_action.ravel(), second_action.ravel(), 1)[0] == pytest.approx(
        autocorrelation, abs=0.04
    )


@pytest.mark.parametrize("algorithm", [DDPG(), TD3(), SAC(), PPO(distribution="squashed")])
@pytest.mark.parametrize("high", [np.inf, np.finfo(np.float32).max])
def test_bounded_action_algorithms_reject_unbounded_action_spaces(algorithm, high):
    with pytest.raises(UsageError, match=r"requires finite action bounds.*declare"):
        algorithm.build(Spec(observation_space=BOX, action_space=spaces.Box(0, high, (1,))))
