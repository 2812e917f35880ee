"""The functions that exported files compute, from the weights and one example of named inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from plywise.core.agent_protocols import NetworkProgram, SupportsExportPrograms, SupportsSearchPrior
from plywise.core.multi_agent_codec import ABSENT, ACTING
from plywise.core.prng import DUMMY_KEY
from plywise.core.spec import Spec
from plywise.exporters import signature
from plywise.exporters.signature import AgentSignature, NamedArrays, NamedShapes
from plywise.inference.stateless_policy import StatelessPolicy, is_all_true

BOOL_SCALAR = jax.ShapeDtypeStruct((), bool)
RANDOM_KEY = "random_key"


class Program(NamedTuple):
    name: str
    inputs: NamedShapes
    """The shape and dtype of each input, without the batch axis."""
    function: Callable[[PyTree, NamedArrays], NamedArrays]


def make_policy_program(policy: StatelessPolicy, masked_actions: Sequence[int]) -> Program:
    """Returns the program that selects actions. `masked_actions` were masked in training."""
    spec, agent_signatures = (
        policy.spec,
        signature.make_agent_signatures(policy.spec, masked_actions),
    )
    input_shapes: NamedShapes = {}
    for agent_signature in agent_signatures:
        input_shapes |= (
            signature.get_leaf_shapes(
                agent_signature.observations.space, agent_signature.observation_name
            )
            | agent_signature.mask_shapes
        )
        input_shapes |= {agent_signature.present_name: BOOL_SCALAR} if spec.agents else {}
    if policy.state_size:
        input_shapes["state"] = jax.ShapeDtypeStruct((policy.state_size,), np.float32)
    if policy.accepts_missing_observations:
        input_shapes["lost"] = BOOL_SCALAR
    if not policy.deterministic:
        input_shapes[RANDOM_KEY] = jax.ShapeDtypeStruct(DUMMY_KEY.shape, DUMMY_KEY.dtype)

    def select_action(weights: PyTree, inputs: NamedArrays) -> NamedArrays:
        observation, action_mask, is_mask_valid = (
            _encode_multi_agent if spec.agents else _encode_single_agent
        )(agent_signatures, inputs)
        state, is_missing = inputs.get("state", jnp.zeros(0)), inputs.get("lost", jnp.bool_(False))
        key = inputs.get(RANDOM_KEY, DUMMY_KEY)
        action, next_state, is_finite = policy.step(
            weights, observation, action_mask, state, is_missing, key
        )
        is_observation_finite = jnp.isfinite(spec.observations.get_floats(observation))
        outputs = {
            "valid": is_all_true(
                [is_mask_valid, is_finite, is_observation_finite | is_missing, jnp.isfinite(state)]
            )
        }
        for index, agent_signature in enumerate(agent_signatures):
            agent_action = (
                action[spec.multi_agent_codec.action_columns[index].astype(int)]
                if spec.agents
                else action
            )
            agent_action = (
                agent_action[0]
                if spec.agents and agent_signature.actions.is_index
                else agent_action
            )
            outputs |= signature.to_named_action(
                agent_signature.actions, agent_signature.action_name, agent_action
            )
        if policy.state_size:
            outputs["next_state"] = next_state
        if isinstance(policy.agent, SupportsSearchPrior):
            outputs |= policy.agent.predict_search_prior(weights, observation)
        return outputs

    return Program("policy", input_shapes, select_action)


def _encode_single_agent(
    agent_signatures: list[AgentSignature], inputs: NamedArrays
) -> tuple[Array, Array, Array]:
    """Returns the encoded observation, the action mask, and whether the mask is valid."""
    (agent_signature,) = agent_signatures
    action_mask = agent_signature.encode_mask(inputs)
    return (
        agent_signature.encode_observation(inputs),
        action_mask,
        agent_signature.has_legal_action(action_mask),
    )


def _encode_multi_agent(
    agent_signatures: list[AgentSignature], inputs: NamedArrays
) -> tuple[Array, Array, Array]:
    """Returns the joint observation, the joint action mask, and whether the mask is valid.

    As in `Policy.act`, an agent whose mask allows no action is absent.
    """
    observations, masks, agent_statuses, validity_flags = [], [], [], []
    for agent_signature in agent_signatures:
        action_mask = agent_signature.encode_mask(inputs)
        is_acting = inputs[agent_signature.present_name] & (
            action_mask.any() | (action_mask.size == 0)
        )
        observations.append(
            jnp.where(
                is_acting,
                agent_signature.observations.as_vector(agent_signature.encode_observation(inputs)),
                0,
            )
        )
        masks.append(action_mask | ~is_acting)
        agent_statuses.append(jnp.where(is_acting, ACTING, ABSENT).astype(jnp.float32)[None])
        validity_flags.append(agent_signature.has_legal_action(masks[-1]))
    return (
        jnp.concatenate(observations + agent_statuses),
        jnp.concatenate(masks),
        is_all_true(validity_flags),
    )


def make_network_programs(policy: StatelessPolicy) -> list[Program]:
    """Returns a planner's networks, for a format that cannot represent its search."""
    assert isinstance(policy.agent, SupportsExportPrograms)
    return [_make_network_program(x, policy.spec) for x in policy.agent.get_export_programs()]


def _make_network_program(network: NetworkProgram, spec: Spec) -> Program:
    """Returns `network` with one named input or output per leaf of the spaces in `spec`."""
    (agent_signature,) = signature.make_agent_signatures(spec, ())
    shapes = {
        "observation": signature.get_leaf_shapes(spec.observation_space, "observation"),
        "latent": {"latent": jax.ShapeDtypeStruct((network.latent_size,), np.float32)},
        "action": signature.get_leaf_shapes(spec.action_space, "action"),
    }
    encoders: dict[str, Callable[[NamedArrays], Array]] = {
        "observation": agent_signature.encode_observation,
        "latent": itemgetter("latent"),
        "action": partial(signature.encode_action, spec.actions),
    }

    def run_network(weights: PyTree, inputs: NamedArrays) -> NamedArrays:
        outputs = network.function(weights, *(encoders[name](inputs) for name in network.inputs))
        for root in network.observation_outputs:
            parts = spec.observations.split_fields(outputs.pop(root))
            names = signature.get_named_leaves(spec.observation_space, root)
            for name, (field, part) in zip(names, parts, strict=True):
                outputs[name] = part.reshape(field.leaf.space.shape)
        return outputs

    input_shapes = {name: x for root in network.inputs for name, x in shapes[root].items()}
    return Program(network.name, input_shapes, run_network)
