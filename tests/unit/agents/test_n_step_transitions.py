"""n-step transitions, against hand-computed values and a reference that walks through episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

from plywise import DDPG, RPC
from plywise.agents.off_policy.transitions import TransitionReader
from plywise.core.agent import AgentState
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.windows import ReplayRecord, Windows

KEY = jax.random.key(0)
BOX = spaces.Box(-1, 1, (1,))
SPEC = Spec(observation_space=BOX, action_space=BOX)
TERMINATED, TRUNCATED = 1, 2


def walk_episode(end_codes, step, n_step, discount):
    """Returns the reward, discount and bootstrap observation from `step`, whose reward is -step."""
    reward = 0.0
    for offset in range(n_step):
        index = step + offset
        reward -= discount**offset * index
        if end_codes[index] == TERMINATED:
            return reward, 0.0, None
        if end_codes[index] == TRUNCATED:
            return reward, discount ** (offset + 1), index + 0.5
        if index + 2 == len(end_codes) and end_codes[index + 1] != TERMINATED:
            # The last stored step has no next observation yet.
            break
    return reward, discount ** (offset + 1), index + 1


@pytest.mark.parametrize("recurrent_options", [{}, {"recurrent": True, "sequence_length": 3}])
def test_transitions_from_a_wrapped_buffer_match_the_reference(recurrent_options):
    options = DDPG(
        n_step=4,
        discount=0.5,
        replay_size=40,
        batch_size=600,
        normalise_observations=False,
        **recurrent_options,
    )
    reader, encoder = TransitionReader(options, SPEC), options.make_encoder(SPEC)
    end_codes = np.random.default_rng(0).choice(3, 60, p=[0.76, 0.12, 0.12])
    end_codes[-3:] = 0
    steps, codes = np.arange(60, dtype=np.float32)[:, None], end_codes[:, None]
    mask = np.ones((60, 1, 0), bool)
    trajectory = Transition(
        *(steps[..., None], mask, steps[..., None], None, None, -steps),
        *(codes == TERMINATED, codes == TRUNCATED, steps[..., None] + 0.5, None, mask),
    )
    buffer = ReplayBuffer(trajectory, reader.sampling)

    @jax.jit
    def sample_transitions():
        replay = buffer.init()
        for rows in (slice(30), slice(30, 60)):
            replay = buffer.add(replay, jax.tree.map(lambda x, rows=rows: x[rows], trajectory))
        batch, _ = buffer.sample(replay, KEY)
        transitions = reader.read_transitions(batch)
        zero_encoder = jax.tree.map(lambda spec: jnp.zeros(spec.shape), encoder)
        features = [
            reader.encode_observations(encoder.init_statistics(), batch, zero_encoder, is_next=x)
            for x in (False, True)
        ]
        return transitions, transitions.sum_rewards(transitions.rewards), features

    transitions, rewards, (features, next_features) = jax.device_get(sample_transitions())
    valid_indices = np.flatnonzero(transitions.sample_weight)
    assert set(transitions.bootstrap_discount[valid_indices]) == {0, 0.5, 0.25, 0.125, 0.0625}
    for index in valid_indices:
        step = int(features[index, 0])
        reward, discount, next_observation = walk_episode(end_codes, step, 4, 0.5)
        assert transitions.action[index, 0] == step
        assert (rewards[index], transitions.bootstrap_discount[index]) == (reward, discount)
        assert next_observation in (None, next_features[index, 0])


def make_batch():
    """Returns three windows with observations and rewards 1, 2, 3 and 4.

    The first is complete. After two steps the second terminates, and the third is truncated.
    """
    rows = ReplayRecord(
        observation=jnp.tile(jnp.float32([[1], [2], [3], [4]]), (3, 1, 1)),
        action=jnp.zeros((3, 4, 1)),
        extras=None,
        reward=jnp.tile(jnp.float32([1, 2, 3, 4]), (3, 1)),
        terminated=jnp.zeros((3, 4), bool).at[1, 1].set(True),
        final=None,
        action_mask=jnp.ones((3, 4, 0), bool),
    )
    return Windows(rows, jnp.array([3, 2, 2]), None, None, jnp.ones(3))


def test_the_td_target_matches_hand_computation():
    options = {"hidden_sizes": (), "discount": 0.5, "reward_scale": 2, "optimizer": optax.sgd(1)}
    agent = DDPG(n_step=3, **options).build(SPEC)

    @jax.jit
    def compute_errors():
        learner = agent.init_learner(policy := agent.init_policy(KEY), KEY)
        # The critic is 0, and the target critic is Q = 8 s.
        learner = learner._replace(
            critics=learner.critics.replace_vector(jnp.zeros(3)),
            target_critics=learner.critics.replace_vector(jnp.float32([8, 0, 0])),
        )
        return agent.learn(AgentState(policy, learner), make_batch(), KEY).errors

    expected = [2 * (1 + 1 + 0.75) + 32 / 8, 2 * (1 + 1), 2 * (1 + 1) + 24 / 4]
    assert compute_errors().tolist() == pytest.approx(expected)


def test_rpc_subtracts_the_information_cost_of_each_nonterminal_step(monkeypatch):
    agent = RPC(n_step=3, hidden_sizes=(), initial_price=1, price_learning_rate=0).build(SPEC)
    costs = jnp.arange(1.0, 10)
    monkeypatch.setattr(agent, "compute_information_cost", lambda *_: costs)
    learn = agent.learn_with_regulariser
    monkeypatch.setattr(
        agent, "learn_with_regulariser", lambda *x: learn(*x)._replace(errors=x[-1])
    )

    @jax.jit
    def compute_penalty():
        state = AgentState(policy := agent.init_policy(KEY), agent.init_learner(policy, KEY))
        return agent.learn(state, make_batch(), KEY).errors

    assert compute_penalty().tolist() == [[1, 2, 3], [4, 0, 6], [7, 0, 0]]
