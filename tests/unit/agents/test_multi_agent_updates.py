"""Multi-agent targets and losses, on networks with manually set weights."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from module_helpers import fill_with

import plywise
from plywise.core.agent import AgentState
from plywise.core.multi_agent_codec import ABSENT, ACTING, TRUNCATED
from plywise.core.prng import wrap_key
from plywise.core.spec import Spec
from plywise.replay.windows import ReplayRecord, Windows

KEY = wrap_key(np.zeros(2, np.uint32))
SCALAR_SPACE = spaces.Box(-1, 1, (1,))
BASE_OPTIONS = {"hidden_sizes": [1], "reward_scale": 1.0, "discount": 0.5, "optimizer": "sgd"}
BASE_OPTIONS |= {"learning_rate": 1.0, "max_gradient_norm": None, "target_rate": 0.25}
RELU_OFFSET = 100.0
"""Added before the single ReLU and subtracted after it, which makes each network linear."""


def make_linear_weights(networks, own_weights, *, joint_input_weights=0.0, bias=0.0):
    """Returns the weights of a linear network.

    Each output is `bias` + `own_weights` @ own inputs + `joint_input_weights` @ all agents' inputs.
    """
    template = jax.eval_shape(networks.layout.init, KEY)
    values = {
        "other_agent_weight": joint_input_weights,
        "mlp/layers/0/weight": own_weights,
        "mlp/layers/0/bias": RELU_OFFSET,
        "mlp/layers/1/weight": 1,
        "mlp/layers/1/bias": np.array(bias) - RELU_OFFSET,
    }
    arrays = [np.broadcast_to(np.float32(values[name]), shape) for name, shape in template.shapes]
    return template.replace_vector(np.concatenate([x.ravel() for x in arrays]))


class TwoAgentSetup:
    """Two homogeneous agents with scalar observations. A critic input is (observation, action, 1).

    Q is own observation + 2 * own action + 10 * the other's observation + 20 * the other's action,
    and the target critic is Q + 1. The actors output 0.5 and the target actors -0.5, for any
    observation.
    """

    def __init__(
        self, options_class=plywise.MADDPG, action_space=SCALAR_SPACE, critic_bias=0.0, **options
    ):
        spec = Spec(
            observation_space=spaces.Tuple([SCALAR_SPACE] * 2),
            action_space=spaces.Tuple([action_space] * 2),
            agents=("agent_0", "agent_1"),
        )
        self.agent = options_class(**BASE_OPTIONS | options).build(spec)
        (self.group,), self.mask_size = self.agent.groups, sum(spec.actions.sizes)
        self.policy = jax.jit(self.agent.init_policy)(KEY)
        self.learner_state = jax.jit(self.agent.init_learner)(self.policy, KEY)
        (self.learner,) = self.learner_state.groups
        action_values = [2.0] if action_space is SCALAR_SPACE else [0.0, 2.0]
        own_weights = np.array([1, *action_values, 0])

        def make_critic_weights(bias_offset):
            bias = np.array(critic_bias) + bias_offset
            return make_linear_weights(
                self.group.critics,
                own_weights,
                joint_input_weights=np.tile(10 * own_weights, 2),
                bias=bias,
            )

        has_target = self.learner.critics.target is not None
        critic_state = self.learner.critics._replace(
            weights=make_critic_weights(0), target=make_critic_weights(1) if has_target else None
        )
        self.learner = self.learner._replace(critics=critic_state)
        self.set_actors(math.atanh(0.5), math.atanh(-0.5))

    def set_actors(self, online_bias, target_bias=None):
        weights = make_linear_weights(self.group.actors, 0, bias=online_bias)
        self.policy = self.policy._replace(
            actors=(self.policy.actors[0]._replace(weights=weights),)
        )
        if self.learner.target_actors is not None:
            targets = make_linear_weights(self.group.actors, 0, bias=target_bias)
            self.learner = self.learner._replace(target_actors=targets)

    def make_batch(
        self,
        next_status=(ACTING, ACTING),
        status=(ACTING, ACTING),
        terminated=False,
        weight=(1.0,),
        mask=True,
    ):
        """Returns a batch that repeats one transition once per entry of `weight`.

        The agents observe 1 and 2, take actions 0.1 and 0.2 (0 and 1 if discrete), receive rewards
        3 and 4, and then observe 5 and 6.
        """
        records = ReplayRecord(
            observation=[[1, 2, *status], [5, 6, *next_status]],
            action=[[0, 1] if self.mask_size else [0.1, 0.2], [0, 0]],
            extras=None,
            reward=[7, 0],
            terminated=[terminated, False],
            final=[False, False],
            action_mask=np.broadcast_to(mask, (2, self.mask_size)),
            shares=[[3, 4], [0, 0]],
        )
        flag_names, batch_size = ("terminated", "final", "action_mask"), len(weight)
        arrays = {
            name: jnp.array([x] * batch_size, bool if name in flag_names else jnp.float32)
            for name, x in records._asdict().items()
            if x is not None
        }
        steps = jnp.ones(batch_size, int)
        return Windows(
            records._replace(**arrays), steps, steps * terminated > 0, None, jnp.array(weight)
        )

    def make_state(self, updates=0):
        return AgentState(
            self.policy,
            self.learner_state._replace(groups=(self.learner,), updates=jnp.int32(updates)),
        )

    def compute_target(self, **batch):
        def compute_group_target(state, batch):
            return self.group.compute_target(
                self.learner, self.agent.make_group_batches(state, batch, KEY)[0]
            )

        return np.asarray(
            jax.jit(compute_group_target)(self.make_state(), self.make_batch(**batch))
        )

    def learn(self, updates=0, **batch):
        return jax.jit(self.agent.learn)(self.make_state(updates), self.make_batch(**batch), KEY)


# The target critics at the next step: 1 + 5 - 1 + 60 - 10, and 1 + 6 - 1 + 50 - 10.
NEXT_VALUES = np.array([55.0, 46.0])
TARGETS = np.array([3, 4]) + 0.5 * NEXT_VALUES
VALUES = np.array([1 + 0.2 + 20 + 4, 2 + 0.4 + 10 + 2])


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({}, TARGETS),
        ({"next_status": (TRUNCATED, TRUNCATED)}, TARGETS),
        ({"terminated": True}, [3, 4]),
        # An absent agent is masked from the other agent's critic: 1 + 6 - 1.
        ({"next_status": (ABSENT, ACTING)}, [3, 4 + 0.5 * 6]),
        ({"next_status": (TRUNCATED, ACTING)}, [TARGETS[0], 4 + 0.5 * 6]),
        ({"next_status": (ABSENT, TRUNCATED)}, [3, 4 + 0.5 * 6]),
    ],
)
def test_only_an_agents_own_termination_stops_its_bootstrap(batch, expected):
    assert TwoAgentSetup().compute_target(**batch)[:, 0] == pytest.approx(expected, abs=1e-3)


def test_maddpg_losses_updates_and_targets_match_hand_computation():
    setup = TwoAgentSetup(logit_weight=0.1)
    next_state, metrics, errors, _ = setup.learn()
    # Each actor's own action becomes 0.5, and the other agent's stays as stored in the batch.
    actor_objective, logit = np.array([1 + 1 + 20 + 4, 2 + 1 + 10 + 2]), math.atanh(0.5)
    expected = {
        "loss/critics/agent": (0.5 * (VALUES - TARGETS) ** 2).mean(),
        "loss/actor/agent": -actor_objective.mean(),
        "loss/logits/agent": 0.1 * logit**2,
        "learner/value/agent": VALUES.mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert errors == pytest.approx([np.abs(VALUES - TARGETS).mean()], rel=1e-4)

    def get_last_bias_update(networks, next_weights, previous_weights):
        return (
            networks.layout.unflatten_parameters(next_weights.vector - previous_weights.vector)
            .mlp.layers[-1]
            .bias.ravel()
        )

    (learner,), (actors,) = next_state.learner.groups, next_state.policy.actors
    previous_learner = setup.learner
    update = get_last_bias_update(
        setup.group.critics, learner.critics.weights, previous_learner.critics.weights
    )
    assert update == pytest.approx(TARGETS - VALUES, abs=1e-3)
    # dQ/da is 2, and the derivative of tanh is 0.75.
    update = get_last_bias_update(
        setup.group.actors, actors.weights, setup.policy.actors[0].weights
    )
    assert update == pytest.approx([1.5 - 0.2 * logit] * 2, abs=1e-3)
    expected_target = 0.75 * previous_learner.target_actors.vector + 0.25 * actors.weights.vector
    np.testing.assert_allclose(learner.target_actors.vector, expected_target, rtol=1e-5)
    expected_target = (
        0.75 * previous_learner.critics.target.vector + 0.25 * learner.critics.weights.vector
    )
    np.testing.assert_allclose(learner.critics.target.vector, expected_target, rtol=1e-5)


def test_absent_agent_has_no_gradient_and_is_masked_from_other_critics():
    setup = TwoAgentSetup()
    next_state, metrics, *_ = setup.learn(status=(ABSENT, ACTING))
    assert metrics["learner/value/agent"] == pytest.approx((0 + 2.4) / 2, abs=1e-3)
    for networks, update in (
        (
            setup.group.actors,
            next_state.policy.actors[0].weights.vector - setup.policy.actors[0].weights.vector,
        ),
        (
            setup.group.critics,
            next_state.learner.groups[0].critics.weights.vector
            - setup.learner.critics.weights.vector,
        ),
    ):
        update_norms = sum(
            jnp.abs(x).sum((1, 2, 3))
            for x in jax.tree.leaves(networks.layout.unflatten_parameters(update))
        )
        assert update_norms[0] == 0 < update_norms[1]


@pytest.mark.parametrize(
    "options_class", [plywise.MADDPG, plywise.MATD3, plywise.MASAC, plywise.MAD3PG]
)
@pytest.mark.slow
def test_per_sample_weights_scale_each_gradient_contribution(options_class):
    options = {"hidden_sizes": [4], "optimizer": "sgd", "max_gradient_norm": None}
    setup = TwoAgentSetup(options_class)
    setup.agent = options_class(**options, learning_rate=1.0).build(setup.agent._spec)
    policy = setup.agent.init_policy(KEY)
    state = AgentState(policy, setup.agent.init_learner(policy, KEY))

    @jax.jit
    def compute_update(weight):
        batch = setup.make_batch(weight=[1.0, 1.0])._replace(weight=weight)
        records = batch.rows._replace(
            observation=batch.rows.observation.at[1, :, :2].multiply(-0.3)
        )
        next_state = setup.agent.learn(state, batch._replace(rows=records), KEY).state
        weights_by_state = [
            (x.policy.actors[0].weights, x.learner.groups[0].critics.weights)
            for x in (next_state, state)
        ]
        return ravel_pytree(weights_by_state[0])[0] - ravel_pytree(weights_by_state[1])[0]

    first_update, second_update, combined_update = (
        compute_update(jnp.array(x)) for x in ([1.0, 0], [0, 1.0], [0.5, 3.0])
    )
    assert np.abs(first_update - second_update).max() > 0.01
    np.testing.assert_allclose(combined_update, 0.5 * first_update + 3 * second_update, atol=1e-5)


@pytest.mark.parametrize(("updates", "correction"), [(0, 0.5), (50, 0.75), (1000, 1.0)])
@pytest.mark.slow
def test_importance_sampling_exponent_anneals_to_one(updates, correction):
    setup = TwoAgentSetup(prioritised=True, priority_correction_updates=100)
    assert setup.agent.schedule(1).sampling.priority_correction == 1
    (group_batch,) = setup.agent.make_group_batches(
        setup.make_state(updates), setup.make_batch(weight=[0.4, 1.6]), KEY
    )
    weights = group_batch.importance_weight
    assert weights[0, 1] / weights[0, 0] == pytest.approx(4**correction)


@pytest.mark.parametrize(
    ("clipping", "expected_weight_update"), [("tensor", 0.5), ("global", 0.5 * 3 / 5)]
)
def test_gradient_is_clipped_per_agent(clipping, expected_weight_update):
    actors = TwoAgentSetup(max_gradient_norm=0.5, clipping=clipping).group.actors
    weights = jax.tree.map(jnp.zeros_like, actors.layout.init(KEY))
    gradient = fill_with(
        actors.layout.module,
        *jnp.float32([[3, 0.1], [0, 0], [0, 0], [4, 0.2]]).reshape(4, 2, 1, 1, 1),
    )
    optimizer_output = actors.step(weights, gradient, actors.optimizer.init(weights))
    first_layer, last_layer = actors.layout.unflatten_parameters(
        -optimizer_output.parameters.vector
    ).mlp.layers
    assert first_layer.weight.ravel() == pytest.approx([expected_weight_update, 0.1])
    assert last_layer.bias.ravel() == pytest.approx([0.5 if clipping == "tensor" else 0.4, 0.2])


def test_matd3_uses_the_minimum_target_the_first_critic_and_delayed_updates():
    setup = TwoAgentSetup(plywise.MATD3, critic_bias=[[[0]], [[-8]]], target_noise=0)
    assert setup.compute_target()[:, 0] == pytest.approx(TARGETS - 4, abs=1e-3)
    (even_step_state, metrics, errors, _), (odd_step_state, *_) = (
        setup.learn(updates) for updates in (0, 1)
    )
    assert metrics["loss/actor/agent"] == pytest.approx(-(26 + 15) / 2, abs=1e-3)
    max_errors = np.abs([VALUES - TARGETS + 4, VALUES - TARGETS - 4]).max(0)
    assert errors == pytest.approx([max_errors.mean()], abs=1e-3)

    def get_changed_flags(state):
        actors, targets = state.policy.actors[0].weights, state.learner.groups[0].critics.target
        previous_weights = setup.policy.actors[0].weights, setup.learner.critics.target
        return [
            bool((x.vector != y.vector).any())
            for x, y in zip((actors, targets), previous_weights, strict=True)
        ]

    assert (get_changed_flags(even_step_state), get_changed_flags(odd_step_state)) == (
        [True, False],
        [False, True],
    )


@pytest.mark.parametrize(("smoothing", "other_shifts"), [("own", {0}), ("everyone", {-0.5, 0.7})])
def test_target_smoothing_noise_is_clipped_to_its_limit_and_the_action_bounds(
    smoothing, other_shifts
):
    setup = TwoAgentSetup(
        plywise.MATD3, target_noise=1e6, target_noise_limit=0.7, smoothing=smoothing
    )
    shifts = 2 * (setup.compute_target(weight=[1.0] * 100)[0] - TARGETS[0])
    expected = {
        round(2 * own_shift + 20 * other_shift, 1)
        for own_shift in (-0.5, 0.7)
        for other_shift in other_shifts
    }
    assert {round(shift, 1) for shift in shifts.tolist()} == expected


@pytest.mark.slow
def test_discrete_masac_uses_each_agents_exact_entropy_over_legal_actions():
    options = {"initial_temperature": 2.0, "critic_bias": [[[0]], [[-8]]]}
    setup = TwoAgentSetup(plywise.MASAC, spaces.Discrete(2), **options)
    setup.set_actors([[0.0], [math.log(3)]])
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    # Only action 0 is legal for the second agent. The first selects action 1, which adds 2 to Q,
    # with probability 0.75.
    batch = {"weight": [1.0] * 4000, "mask": [True, True, True, False]}
    first_agent_targets, second_agent_targets = setup.compute_target(**batch)
    soft_target = 3 + 0.5 * (1 - 8 + 5 + 60 + 2 * entropy)
    assert np.unique(first_agent_targets.round(2)) == pytest.approx(
        [soft_target, soft_target + 1], abs=0.01
    )
    assert first_agent_targets.mean() == pytest.approx(soft_target + 0.75, abs=0.03)
    assert np.unique(second_agent_targets.round(2)) == pytest.approx(
        [4 + 0.5 * 49, 4 + 0.5 * 69], abs=0.01
    )
    next_state, metrics, *_ = setup.learn(**batch)
    actor_objective = (1 + 1.5 + 20 + 20 - 8 + 2 * entropy) + (2 + 10 - 8)
    assert metrics["loss/actor/agent"] == pytest.approx(-actor_objective / 2, abs=0.03)
    # The first agent's entropy exceeds 0.4 of its maximum. The second agent's target entropy is 0.
    temperatures = next_state.learner.groups[0].temperature.value.ravel()
    assert temperatures[0] < 2 and temperatures[1] == pytest.approx(2)


@pytest.mark.slow
def test_gaussian_masac_with_a_value_network_matches_hand_computation():
    setup = TwoAgentSetup(plywise.MASAC, initial_temperature=2.0, value_network=True)
    setup.set_actors(0.0)
    x = np.random.default_rng(0).normal(size=10**6)
    entropy = 0.5 * math.log(2 * math.pi * math.e) + np.log(1 - np.tanh(x) ** 2).mean()
    values = make_linear_weights(
        setup.group.value_networks, [1, 0], joint_input_weights=[10, 0, 10, 0]
    )
    setup.learner = setup.learner._replace(
        values=setup.learner.values._replace(weights=values, target=values)
    )
    assert setup.compute_target()[:, 0] == pytest.approx([3 + 0.5 * 65, 4 + 0.5 * 56], abs=1e-3)
    next_state, metrics, *_ = setup.learn(weight=[1.0] * 100_000)
    assert metrics["learner/entropy/agent"] == pytest.approx(entropy, abs=0.01)
    # Resampled actions have mean 0, so the value network's error is only the entropy term.
    update = setup.group.value_networks.layout.unflatten_parameters(
        next_state.learner.groups[0].values.weights.vector - values.vector
    )
    assert update.mlp.layers[-1].bias.ravel() == pytest.approx([2 * entropy] * 2, abs=0.15)


def test_mad3pg_projects_the_shifted_distribution_and_maximises_its_mean():
    log_probabilities = np.log([0.2, 0.3, 0.5])[:, None]
    setup = TwoAgentSetup(
        plywise.MAD3PG, critic_bias=log_probabilities, value_bins=3, value_range=[0, 8]
    )
    # The atoms 0, 4 and 8 move to 3, 5 and 7 for agent 0, and to 4, 6 and 8 for agent 1.
    targets = np.array([[0.05, 0.15 + 0.225 + 0.125, 0.075 + 0.375], [0, 0.35, 0.65]])
    np.testing.assert_allclose(setup.compute_target()[..., 0], targets, atol=1e-4)
    np.testing.assert_allclose(
        setup.compute_target(terminated=True)[..., 0], [[0.25, 0.75, 0], [0, 1, 0]], atol=1e-4
    )
    _, metrics, errors, _ = setup.learn()
    cross_entropy = -(targets @ log_probabilities).mean()
    assert [metrics["loss/critics/agent"], *errors] == pytest.approx([cross_entropy] * 2, rel=1e-3)
    assert metrics["loss/actor/agent"] == pytest.approx(-5.2, rel=1e-3)


@pytest.mark.parametrize("options_class", [plywise.MADDPG, plywise.MAD3PG])
def test_reward_rescaling_preserves_value_predictions(options_class):
    spec = Spec(
        observation_space=spaces.Tuple([SCALAR_SPACE]),
        action_space=spaces.Tuple([SCALAR_SPACE]),
        agents=("agent_0",),
    )
    (group,) = options_class(hidden_sizes=[1], discount=0.5).build(spec).groups
    is_distribution, ones = options_class is plywise.MAD3PG, jnp.ones((8, 1), bool)
    # Initially the atoms span [0, 2] and the scale is 1. Both value heads predict 1.2.
    outputs = -(((np.linspace(0, 2, 51) - 1.2) / 0.2) ** 2) if is_distribution else [1.2]

    @jax.jit
    def predict_value(reward):
        learner = group.init_learner(group.init_actors(KEY), KEY)
        learner = group.observe(learner, 1.0 * ones, ~ones, ones, jnp.bool_(False))
        weights = jax.tree.map(
            lambda x: jnp.zeros_like(x).at[-len(outputs) :].set(np.array(outputs)),
            learner.critics.weights,
        )
        learner = learner._replace(critics=learner.critics._replace(weights=weights))

        def observe_rewards(_, learner):
            return group.observe(learner, reward * ones, ~ones, ones, jnp.bool_(True))

        learner = jax.lax.fori_loop(0, 100, observe_rewards, learner)
        scaling, bias = group.get_scaling(learner), learner.critics.weights.vector[-len(outputs) :]
        value = group.make_value_head(scaling).decode_value(bias.reshape(1, 1, -1, 1))
        return (
            scaling.transform.value_offset + scaling.transform.scale * value.squeeze(),
            scaling.support,
        )

    value, support = predict_value(-4.0)
    # Half the final spacing of the atoms. Unconverted logits would predict -2.
    assert float(value) == pytest.approx(1.2, abs=0.1)
    assert support is None or support.tolist() == [-4, 1]


@pytest.mark.parametrize(
    ("middle_status", "terminated", "expected"),
    [
        ((ACTING, ACTING), False, np.array([3, 4]) + 0.5 * TARGETS),
        ((ACTING, ACTING), True, [3 + 1.5, 4 + 2]),
        # The transition ends where the second agent leaves, at the first agent's observation 1.
        ((ACTING, ABSENT), False, [3 + 0.5 * (1 + 1 - 1), 4]),
    ],
)
def test_n_step_targets_end_at_termination_and_when_an_agent_leaves(
    middle_status, terminated, expected
):
    setup = TwoAgentSetup(n_step=2)
    last_step = setup.make_batch(status=middle_status, terminated=terminated)
    rows = jax.tree.map(
        lambda first, last: jnp.concatenate([first[:, :1], last], axis=1),
        setup.make_batch().rows,
        last_step.rows,
    )
    setup.make_batch = lambda: last_step._replace(rows=rows, steps=last_step.steps + 1)
    assert setup.compute_target().ravel() == pytest.approx(expected, rel=1e-5)
