"""Agent requirements, wrappers, and the optional protocols that tools use."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from policy_factories import VECTOR_SPACE, make_random_policy

import plywise
from plywise.agents import registry
from plywise.agents.components.curiosity import CuriosityWrapper
from plywise.core import pytree
from plywise.core.agent import AgentRequirements, AgentState, unwrap_agent
from plywise.core.spec import Spec
from plywise.inference.stateless_policy import StatelessPolicy

SPEC = Spec(observation_space=VECTOR_SPACE, action_space=VECTOR_SPACE)
DISCRETE_SPEC = Spec(observation_space=VECTOR_SPACE, action_space=spaces.Discrete(2))
KEY = jax.random.key(0)
MODEL_OPTIONS = {"members": 2, "model_hidden_sizes": (4,), "reward_hidden_sizes": (4,)}


def test_each_algorithm_declares_its_requirements():
    names_by_requirements = {}
    for name in registry.ALGORITHMS:
        requirements = registry.resolve_algorithm_class(name).requirements
        names_by_requirements.setdefault(requirements, set()).add(name)
    assert names_by_requirements == {
        AgentRequirements(): {"muzero", "merlin", "pqn"},
        AgentRequirements(data_source="online_or_dataset"): {"dqn"},
        AgentRequirements(supports_privileged_keys=True): {"a2c", "ppo", "trpo"},
        AgentRequirements(data_source="dataset"): {"bc", "iql", "td3-bc"},
        AgentRequirements(simulator_access="in_act"): {"alphazero"},
        AgentRequirements(simulator_access="on_host"): {"pi-iw", "pi-hiw"},
        AgentRequirements(data_source="online_or_dataset", has_nested_loops=True): {
            "pets",
            "mbpo",
            "me-ppo",
            "me-trpo",
        },
        AgentRequirements(data_source="online_or_dataset", supports_privileged_keys=True): {
            "ddpg",
            "td3",
            "sac",
            "flash-sac",
            "rpc",
        },
        AgentRequirements(environment_kind="multi_agent"): {"maddpg", "matd3", "masac", "mad3pg"},
    }


def test_every_algorithm_with_a_curiosity_option_wraps_its_agent_in_build():
    options_classes = map(registry.resolve_algorithm_class, registry.ALGORITHMS)
    options_classes = [x for x in options_classes if "curiosity" in x.get_names()]
    assert plywise.PPO in options_classes
    for options_class in options_classes:
        spec = DISCRETE_SPEC if options_class in (plywise.DQN, plywise.PQN) else SPEC
        agent = options_class(curiosity=True).build(spec)
        assert isinstance(agent, CuriosityWrapper)
        assert type(unwrap_agent(agent)) is type(options_class().build(spec))


def test_wrapper_does_not_hide_an_optional_protocol():
    options = plywise.RPC(curiosity=True, hidden_sizes=(4,))
    policy = make_random_policy(options, VECTOR_SPACE, VECTOR_SPACE)
    carry = policy.mark_missing_observations(policy.agent.init_carry(2), np.array([False, True]))
    assert carry.is_missing.tolist() == [False, True]
    assert StatelessPolicy(policy).accepts_missing_observations
    assert copy.copy(policy.agent).options is options


def test_transferable_state_has_weights_but_no_transitions_or_step_count():
    agent = plywise.MBPO(**MODEL_OPTIONS).build(SPEC)

    def init_transferable_state():
        policy = agent.init_policy(KEY)
        return agent.get_transferable_state(AgentState(policy, agent.init_learner(policy, KEY)))

    paths = pytree.flatten_with_paths("agent", jax.eval_shape(init_transferable_state))
    prefixes = "agent/policy/model/", "agent/policy/inner/", "agent/learner/inner/"
    assert all(path.startswith(prefixes) for path in paths)
    assert all(any(path.startswith(prefix) for path in paths) for prefix in prefixes)


@pytest.mark.parametrize(
    "options",
    [
        plywise.PETS(horizon=2, candidates=4, elites=2, iterations=2, **MODEL_OPTIONS),
        plywise.MuZero(simulations=3, samples=2, latent_size=4, hidden_sizes=(4,)),
    ],
    ids=["pets", "muzero"],
)
@pytest.mark.slow
def test_act_with_trace_returns_the_decision_of_act(options):
    policy = make_random_policy(options, VECTOR_SPACE, VECTOR_SPACE)
    agent = policy.agent
    arguments = policy.weights, agent.init_carry(1), jnp.ones((1, 3)), jnp.ones((1, 0), bool), KEY
    decision, trace = jax.jit(agent.act_with_trace)(*arguments)
    expected = jax.jit(lambda *args: agent.act(*args, explore=False))(*arguments)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), decision, expected)
    if isinstance(options, plywise.PETS):
        np.testing.assert_allclose(trace.actions[0], decision.action[0], atol=1e-6)
        assert trace.candidates.shape == (4, 2, 3)
        assert trace.returns.tolist() == sorted(trace.returns.tolist(), reverse=True)
    else:
        np.testing.assert_array_equal(trace.root_actions[trace.selected_index], decision.action[0])
        assert trace.visits.sum() == 3
