"""Selects the greedy action for one observation with NumPy, if the agent's `act` is small."""

import dataclasses

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.compiled_actor import CompiledActor, unpack_action
from plywise.core.numpy_program import NumpyProgram, has_same_types, make_numpy_program
from plywise.core.prng import DUMMY_KEY
from plywise.core.pytree import PackedLayout
from plywise.core.spec import Spec


@dataclasses.dataclass(frozen=True)
class GreedyPolicy:
    """`CompiledActor.act` for fixed weights and a batch of one, as a `NumpyProgram`."""

    program: NumpyProgram
    output_layout: PackedLayout
    initial_carry_leaves: list[NDArray]
    carry_structure: PyTreeDef

    def act(
        self, carry: PyTree, observation: NDArray, mask: NDArray, error_context: str
    ) -> tuple[NDArray, PyTree]:
        """Returns the encoded action and the next carry. A `carry` of None starts an episode."""
        carry_leaves = self.initial_carry_leaves
        if carry_leaves and carry is not None:
            carry_leaves = jax.tree.leaves(carry)
        packed_output, *carry_leaves = self.program(*carry_leaves, observation, mask, DUMMY_KEY)
        action = unpack_action(packed_output, self.output_layout, error_context)
        return action, self.carry_structure.unflatten(carry_leaves)


def make_greedy_policy(
    actor: CompiledActor, spec: Spec, weights: PyTree, initial_carry: PyTree
) -> GreedyPolicy | None:
    """Returns the NumPy equivalent of the greedy `actor`, or None if it needs XLA."""
    if jax.config.jax_disable_jit:
        return None
    observation = np.zeros((1, spec.observations.width), spec.observations.dtype)
    mask = spec.actions.all_legal_mask[None]
    traced = actor.act.trace(weights, initial_carry, None, observation, mask, DUMMY_KEY)
    _, next_carry, layout = traced.out_info
    if not (has_same_types(next_carry, initial_carry) and (program := make_numpy_program(traced))):
        return None
    program.set_constants(weights)
    return GreedyPolicy(program, layout, *jax.tree.flatten(jax.device_get(initial_carry)))
