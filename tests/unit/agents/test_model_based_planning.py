"""PETS planning and MBPO model rollouts, with known dynamics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cliff_env import TRUE_FUNCTIONS, CliffEnv

from plywise import MBPO, PETS
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition

KEY = jax.random.key(0)


SPEC = Spec(observation_space=CliffEnv.observation_space, action_space=CliffEnv.action_space)


def build_agent_with_data(algorithm, observations=((0.0,),), **options):
    agent = algorithm(**TRUE_FUNCTIONS | options).build(SPEC)
    policy = agent.init_policy(KEY)
    state = AgentState(policy, agent.init_learner(policy, KEY))
    observation_batch, masks = jnp.float32(observations), jnp.ones((len(observations), 0), bool)
    transitions = Transition(
        *(
            observation_batch,
            masks,
            0 * observation_batch,
            observation_batch[:, 0] < 0,
            None,
            -3 + 0 * observation_batch[:, 0],
            observation_batch[:, 0] > 9,
        ),
        *(None, observation_batch + 7, None, masks),
    )
    return agent, agent.add_transitions(state, jax.tree.map(lambda x: x[:, None], transitions))


def test_plan_return_matches_hand_computation():
    agent, state = build_agent_with_data(PETS, discount=0.5)
    plans = jnp.float32([[1, -1], [1, 0], [1, 1]])[..., None]
    returns, _ = agent.roll_out_plans(
        state.policy.model, jnp.float32([0.25]), jnp.ones(0, bool), plans, KEY
    )
    # The first plan terminates at its second step, whose reward is included.
    assert returns.tolist() == [2.75 + 0.5 * 3.25, 1.75 + 0.5 * 1.75 + 0.25 * 2.25]


@pytest.mark.parametrize(
    ("termination_probability", "cutoff", "survival"),
    [(0.25, 1, 0.75), (0.75, 1, 0.25), (0.75, 0.5, 0)],
)
def test_plan_weights_later_rewards_by_the_survival_probability(
    termination_probability, cutoff, survival
):
    agent, state = build_agent_with_data(PETS, discount=0.5, termination_cutoff=cutoff)
    agent.model.functions["termination"] = lambda observation, *_: jnp.full(
        len(observation), termination_probability
    )
    plans = jnp.ones((2, 1, 1))
    returns, _ = agent.roll_out_plans(
        state.policy.model, jnp.float32([0.25]), jnp.ones(0, bool), plans, KEY
    )
    assert returns.tolist() == [2.75 + 0.5 * survival * 3.25]


@pytest.mark.parametrize(
    "options", [{"iterations": 8}, {"planner": "shooting", "candidates": 4000}]
)
def test_cem_and_random_shooting_find_the_optimal_first_action(options):
    def compute_reward(observation, action, next_observation):
        return -((next_observation[0] - 0.3) ** 2)

    agent, state = build_agent_with_data(PETS, horizon=2, reward_function=compute_reward, **options)
    observation, mask = jnp.float32([[0], [0.5]]), jnp.ones((2, 0), bool)
    action, (_, remaining_plan), _ = agent.act(
        state.policy, agent.init_carry(2), observation, mask, KEY, explore=False
    )
    np.testing.assert_allclose(0.5 * action[:, 0], [0.3, -0.2], atol=0.03)
    assert not remaining_plan[:, -1:].any()


@pytest.mark.slow
def test_rollouts_start_from_real_observations_and_truncate_at_the_horizon():
    agent, state = build_agent_with_data(
        MBPO, observations=[[-5.0], [-6.0]], rollouts=8, learner="td3"
    )
    transitions, _ = jax.jit(agent.generate_model_rollouts, static_argnums=3)(
        state.policy, state.learner.real_storage, KEY, 5, 2
    )
    assert set(transitions.observation[::2].ravel().tolist()) == {-5, -6}
    assert (transitions.observation[1] == transitions.next_observation[0]).all()
    assert transitions.truncated[:, 0].tolist() == [False, True, False, True, True]
    assert not transitions.terminated.any()


@pytest.mark.parametrize("increment", [np.nan, np.inf, 1e30])
@pytest.mark.slow
def test_diverged_rollout_keeps_its_observation_and_gets_the_minimum_reward(increment):
    agent, state = build_agent_with_data(
        MBPO, transition_function=lambda x, a, key: x + increment, learner="ddpg"
    )
    transitions, metrics = jax.jit(agent.generate_model_rollouts, static_argnums=3)(
        state.policy, state.learner.real_storage, KEY, 2, 2
    )
    assert not transitions.next_observation.any()
    assert (
        (transitions.reward == -3).all()
        and transitions.truncated.all()
        and metrics["model/diverged"] == 1
    )


def test_large_custom_penalty_is_not_a_divergence():
    agent, state = build_agent_with_data(PETS, reward_function=lambda x, a, y: -1e9)
    prediction = agent.model.step(state.policy.model, jnp.zeros((1, 1)), jnp.zeros((1, 1)), KEY)
    assert (prediction.reward[0], prediction.diverged[0]) == (-1e9, False)


@pytest.mark.slow
def test_mbpo_mixes_in_real_transitions_and_increases_its_horizon():
    options = {"horizon": 1, "final_horizon": 5, "horizon_steps": 100, "warmup_steps": 20}
    agent, state = build_agent_with_data(MBPO, batch_size=40, real_share=0.1, **options)
    assert [agent.get_horizon(jnp.int32(n)) for n in (0, 44, 45, 120, 999)] == [1, 1, 2, 5, 5]
    model_replay = agent.model_buffer.init()._replace(size=jnp.int32(1))
    batch = agent.sample_batch(state.policy.model, state.learner.real_storage, model_replay, KEY)
    assert (batch.rows.reward == -3).sum() == 4
