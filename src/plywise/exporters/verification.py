"""Compares an exported program with the policy, on random observations."""

import logging
from collections.abc import Callable, Mapping

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.agent import AgentWrapper, Decision
from plywise.core.errors import RunError
from plywise.core.prng import wrap_key
from plywise.core.pytree import Arrays
from plywise.core.spec import Spec
from plywise.envs.adapters.gymnasium_env import MASK_KEY
from plywise.exporters import signature
from plywise.exporters.programs import RANDOM_KEY, Program
from plywise.exporters.signature import AgentSignature
from plywise.inference.policy import Policy

SAMPLE_COUNT, EPISODE_STEPS = 16, 3
TOLERANCE = 1e-4
"""Relative to an action's range, or to the magnitude of a network output."""
type ProgramRunner = Callable[[Arrays], Mapping[str, Array | NDArray]]

logger = logging.getLogger("plywise")


class _SamplingAgent(AgentWrapper):
    """Makes `Policy.act` sample with a given key. Its weights are (weights, key data)."""

    def act(self, *args: PyTree, **kwargs: PyTree) -> Decision:
        (weights, key_data), carry, observation, mask, _ = args
        return self.inner.act(weights, carry, observation, mask, wrap_key(key_data), explore=True)


def make_reference_policy(policy: Policy, deterministic: bool) -> Policy:
    """Returns the policy that `verify_policy` compares an export with."""
    agent = policy.agent if deterministic else _SamplingAgent(policy.agent)
    return Policy(agent, policy.spec, policy.weights)


def make_random_inputs(
    program: Program, spec: Spec, generator: np.random.Generator, batch_size: int
) -> Arrays:
    """Returns `batch_size` random inputs of `program`, with the state of an episode's start."""
    agent_signatures = signature.make_agent_signatures(spec, ())
    leaf_spaces = signature.get_named_leaves(spec.action_space, "action")
    for agent_signature in agent_signatures:
        leaf_spaces |= signature.get_named_leaves(
            agent_signature.observations.space, agent_signature.observation_name
        )
    inputs = {}
    for name, x in program.inputs.items():
        shape = batch_size, *x.shape
        if MASK_KEY in name.split(".") or x.dtype.kind == "b":
            value: NDArray = generator.random(shape) < 0.75
        elif name == RANDOM_KEY:
            value = generator.integers(2**32, size=shape)
        elif name in leaf_spaces and not isinstance(leaf_spaces[name].space, spaces.Box):
            sizes, min_values = (
                array.reshape(x.shape) for array in leaf_spaces[name].discrete_ranges
            )
            value = min_values + generator.integers(0, sizes, shape)
        elif x.dtype.kind == "f":
            scale = 10 ** generator.uniform(-2, 0.5, (batch_size, *[1] * len(x.shape)))
            value = (name != "state") * scale * generator.normal(size=shape)
        else:
            value = generator.integers(0, 256 if x.dtype == np.uint8 else 4, shape)
        inputs[name] = value.astype(x.dtype)
    for agent_signature in agent_signatures:
        _ensure_legal_action(agent_signature, inputs, generator)
    return inputs | ({"lost": np.zeros(batch_size, bool)} if "lost" in inputs else {})


def _ensure_legal_action(
    agent_signature: AgentSignature, inputs: Arrays, generator: np.random.Generator
) -> None:
    """Makes one value of each discrete component legal, in place."""
    prefixes = f"{agent_signature.mask_name}.", f"{agent_signature.observation_name}.{MASK_KEY}."
    masks = [x.reshape(len(x), -1) for name, x in inputs.items() if f"{name}.".startswith(prefixes)]
    columns, sizes = [column for mask in masks for column in mask.T], agent_signature.actions.sizes
    if len(columns) == sum(sizes):
        for size, end in zip(sizes, np.cumsum(sizes), strict=True):
            for sample_index, offset_from_end in enumerate(
                generator.integers(size, size=len(columns[0]))
            ):
                columns[end - 1 - offset_from_end][sample_index] = 1


def compute_reference_actions(policy: Policy, inputs: Arrays) -> Arrays:
    """Returns the actions of `policy.act` for one example of `inputs`, by output name."""
    spec, agent_signatures = policy.spec, signature.make_agent_signatures(policy.spec, ())
    observations, masks = {}, {}
    for agent_signature in (
        agent_signature
        for agent_signature in agent_signatures
        if inputs.get(agent_signature.present_name, True)
    ):
        observations[agent_signature.agent] = signature.assemble_space_value(
            agent_signature.observations.space, agent_signature.observation_name, inputs
        )
        names = signature.get_named_leaves(agent_signature.actions.space, agent_signature.mask_name)
        leaf_masks = {name: inputs.get(name) for name in names}
        if any(mask is not None for mask in leaf_masks.values()):
            masks[agent_signature.agent] = signature.assemble_space_value(
                agent_signature.actions.space, agent_signature.mask_name, leaf_masks
            )
    if spec.agents:
        actions = policy.act(observations, masks)
    else:
        observation = None if inputs.get("lost") else observations[None]
        actions = {None: policy.act(observation, masks.get(None))}
    return {
        name: np.asarray(leaf.extract_value(actions[agent_signature.agent]))
        for agent_signature in agent_signatures
        if agent_signature.agent in actions
        for name, leaf in signature.get_named_leaves(
            agent_signature.actions.space, agent_signature.action_name
        ).items()
    }


def get_action_ranges(spec: Spec) -> dict[str, NDArray]:
    """Returns `high - low` of each continuous action output, or 1 where it is unbounded."""
    ranges = {}
    for agent_signature in signature.make_agent_signatures(spec, ()):
        for name, leaf in signature.get_named_leaves(
            agent_signature.actions.space, agent_signature.action_name
        ).items():
            if isinstance(leaf.space, spaces.Box) and np.dtype(leaf.space.dtype).kind == "f":
                width = leaf.space.high.astype(float) - leaf.space.low
                ranges[name] = np.where((width > 0) & (width < 1e30), width, 1)
    return ranges


def verify_policy(
    run_program: ProgramRunner, program: Program, policy: Policy, weights: PyTree
) -> None:
    """Checks `run_program` against `policy`. A stateful policy runs `EPISODE_STEPS` steps."""
    generator, ranges = np.random.default_rng(0), get_action_ranges(policy.spec)
    step_count = EPISODE_STEPS if "state" in program.inputs else 1
    step_inputs = [
        make_random_inputs(program, policy.spec, generator, SAMPLE_COUNT) for _ in range(step_count)
    ]
    step_outputs: list[Arrays] = []
    for step_index, inputs in enumerate(step_inputs):
        if step_index:
            inputs["state"] = step_outputs[-1]["next_state"]
        if "lost" in inputs:
            inputs["lost"][::2] = step_index == 1
        step_outputs.append(jax.device_get(run_program(inputs)))
    mismatches = {}
    for sample_index in range(SAMPLE_COUNT):
        policy.reset()
        for inputs, outputs in zip(step_inputs, step_outputs, strict=True):
            policy.weights = (
                (weights, inputs[RANDOM_KEY][sample_index]) if RANDOM_KEY in inputs else weights
            )
            expected = compute_reference_actions(
                policy, {name: x[sample_index] for name, x in inputs.items()}
            )
            for name, x in (expected | {"valid": np.True_}).items():
                # The second term covers float32 rounding of an action that is large for its range.
                tolerance = TOLERANCE * ranges[name] + 1e-6 * np.abs(x) if name in ranges else 0
                if not (abs(outputs[name][sample_index].astype(float) - x) <= tolerance).all():
                    mismatches[sample_index] = (
                        f"{name} was {outputs[name][sample_index]}, expected {x}"
                    )
    _report_mismatches(mismatches)


def verify_networks(
    run_program: ProgramRunner, program: Program, spec: Spec, reference: ProgramRunner
) -> None:
    """Checks every output of `run_program` against `reference`, on random inputs."""
    inputs = make_random_inputs(program, spec, np.random.default_rng(0), SAMPLE_COUNT)
    outputs, mismatches = jax.device_get(run_program(inputs)), {}
    for name, expected in jax.device_get(reference(inputs)).items():
        is_close = np.isclose(outputs[name], expected, 0, TOLERANCE * max(1, abs(expected).max()))
        for sample_index in np.flatnonzero(~is_close.reshape(SAMPLE_COUNT, -1).all(1)).tolist():
            mismatches[sample_index] = (
                f"{name} was {outputs[name][sample_index]}, expected {expected[sample_index]}"
            )
    _report_mismatches(mismatches)


def _report_mismatches(mismatches: Mapping[int, str]) -> None:
    """Raises `RunError` if `mismatches` has several entries, and logs a warning for one.

    Rounding may break a tie between two actions either way, but that is rare.
    """
    if not mismatches:
        return
    message = (
        f"the export differs from the policy on {len(mismatches)} of {SAMPLE_COUNT} random "
        f"observations: {next(iter(mismatches.values())):.300}"
    )
    if len(mismatches) > 1:
        raise RunError(f"{message}. Nothing was written")
    logger.warning("%s, which may be a tie", message)
