"""The NumPy path of `Policy.act` against the compiled one."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from policy_factories import VECTOR_SPACE, make_random_policy, make_random_weights

import plywise
from plywise.core.errors import RunError


@pytest.mark.parametrize(
    ("algorithm", "action_space"),
    [
        (plywise.PPO(hidden_sizes=(8,)), spaces.Discrete(3, start=-1)),
        (plywise.RPC(hidden_sizes=(8,)), VECTOR_SPACE),
        (plywise.SAC(hidden_sizes=(8,)), VECTOR_SPACE),
    ],
)
def test_numpy_actions_match_compiled_actions_after_a_change_of_weights(algorithm, action_space):
    policy = make_random_policy(algorithm, VECTOR_SPACE, action_space)
    generator, codec = np.random.default_rng(0), policy.spec.actions
    for seed in range(2):
        policy.weights, carry = make_random_weights(policy.agent, seed), None
        policy.reset()
        for step, observation in enumerate(generator.normal(size=(6, 3)).astype(np.float32)):
            mask = np.arange(3) != step if codec.is_index else None
            expected, carry = policy.act_on_batch(
                carry, observation[None], codec.encode_mask(mask)[None], "in the test"
            )
            np.testing.assert_allclose(
                policy.act(observation, mask), codec.decode_actions(expected)[0], atol=1e-5
            )
    assert policy._greedy_policy
    policy_copy = copy.deepcopy(policy)
    np.testing.assert_equal(policy_copy.act(observation, mask), policy.act(observation, mask))
    with pytest.raises(RunError, match=r"non-finite observation \(nan\) in act"):
        policy.act([0, np.nan, 0])
