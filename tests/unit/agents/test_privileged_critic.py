"""Observation entries that only the critic reads: declaration, invariance and deployment."""

import json

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from policy_factories import make_random_policy

import plywise
from plywise.core.errors import UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.envs.factory import EnvFactory
from plywise.exporters.programs import make_policy_program
from plywise.inference.stateless_policy import StatelessPolicy
from plywise.tools.serving.request_codec import parse_request

VECTOR = spaces.Box(-9, 9, (2,))
SPACE = spaces.Dict(goal=spaces.Discrete(3), sensor=VECTOR, truth=VECTOR)
PRIVILEGED_KEYS = "goal", "truth"


def make_policy(algorithm):
    return make_random_policy(algorithm, SPACE, VECTOR, privileged_keys=PRIVILEGED_KEYS)


def make_declaring_env(privileged_keys, observation_space=SPACE):
    env = gymnasium.Env()
    env.observation_space, env.action_space = observation_space, VECTOR
    env.privileged_keys = privileged_keys
    return gymnasium.Wrapper(env)


@pytest.mark.parametrize(
    "algorithm",
    [
        plywise.PPO(hidden_sizes=[16]),
        plywise.TRPO(hidden_sizes=[16], recurrent=True, memory_size=4),
        plywise.SAC(hidden_sizes=[16]),
        plywise.RPC(hidden_sizes=[16]),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_action_depends_only_on_the_other_entries(algorithm):
    policy = make_policy(algorithm)
    observation = {"goal": 0, "sensor": [1, 2], "truth": [3, 4]}
    changes = {}, {"goal": 2, "truth": [-5, np.nan]}, {"sensor": [2, 1]}
    rows = np.stack([policy.spec.observations.encode_observation(observation | x) for x in changes])

    @jax.jit
    def select_actions(weights, rows):
        arguments = policy.agent.init_carry(3), rows, np.ones((3, 0), bool), wrap_key(DUMMY_KEY)
        return policy.agent.act(weights, *arguments, explore=False).action

    action, same_action, other_action = np.asarray(select_actions(policy.weights, rows)).tolist()
    assert action == same_action != other_action


def test_act_export_and_serving_do_not_require_the_privileged_entries():
    policy, observation = make_policy(plywise.TD3(hidden_sizes=[16])), {"sensor": [1.0, 2.0]}
    action = policy.act(observation)
    assert policy.act(observation | {"truth": "ignored"}).tolist() == action.tolist()
    with pytest.raises(UsageError, match=r"observation\['sensor'\] is missing"):
        policy.act({"truth": [1, 2]})
    stateless_policy = StatelessPolicy(policy)
    program = make_policy_program(stateless_policy, ())
    assert list(program.inputs) == ["observation.sensor"]
    inputs = {"observation.sensor": np.float32([1, 2])}
    np.testing.assert_allclose(
        jax.jit(program.function)(policy.weights, inputs)["action"], action, 1e-4
    )
    for entries in {}, {"goal": 1}:
        body = json.dumps({"observation": observation | entries}).encode()
        row = parse_request(body, stateless_policy, ()).observation
        assert row.tolist() == [1, 0, 0, 1, 2, 0, 0]


def test_privileged_image_is_encoded_only_for_the_critic():
    space = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), sensor=VECTOR)
    spec = Spec(observation_space=space, action_space=VECTOR, privileged_keys=("camera",))
    agent = plywise.SAC().build(spec)
    assert agent.actor_layout.module.encoder.size == 2
    assert len(agent.critics_layout.module.encoder.images) == 1
    row = spec.actor_observations.encode_observation({"sensor": [1, 2]})
    assert spec.observations.decode_row(row)["sensor"].tolist() == [1, 2]


@pytest.mark.parametrize("is_vectorised", [False, True])
def test_declaration_is_read_through_wrappers_and_stored_in_the_spec(is_vectorised):
    def make_env():
        return make_declaring_env(["truth", "goal"])

    source = gymnasium.vector.SyncVectorEnv([make_env]) if is_vectorised else make_env
    with EnvFactory(source, {}) as env_factory:
        spec = Spec.from_json(json.loads(json.dumps(env_factory.spec.to_json())))
    assert spec.privileged_keys == PRIVILEGED_KEYS
    with pytest.raises(UsageError, match=r"the policy has privileged_keys \['goal', 'truth'\]"):
        check_spec_compatibility(
            spec, Spec(observation_space=SPACE, action_space=VECTOR), "the policy"
        )


@pytest.mark.parametrize(
    ("privileged_keys", "space", "message"),
    [
        (["truths"], SPACE, r"\['truths'\] must be some of .* \['goal', 'sensor', 'truth'\]"),
        (list(SPACE), SPACE, "leave at least one for the actor"),
        (["truth"], VECTOR, "Dict observation space, got Box"),
        (["action_mask"], SPACE, "must not contain 'action_mask'"),
        (True, SPACE, "privileged_keys must be a list"),
    ],
)
def test_invalid_declaration_is_rejected(privileged_keys, space, message):
    with pytest.raises(UsageError, match=message):
        EnvFactory(lambda: make_declaring_env(privileged_keys, space), {})


@pytest.mark.parametrize("algorithm", ["merlin", "muzero", "mbpo", "pets"])
def test_algorithm_without_a_separate_critic_is_rejected(algorithm):
    with pytest.raises(UsageError, match=r"privileged_keys \['truth'\], which only a separate"):
        plywise.train(algorithm, lambda: make_declaring_env(["truth"]))
