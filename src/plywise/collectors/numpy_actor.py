"""Evaluates a small exploring `act` with NumPy, which is faster than a call into XLA at each step.

The traced `act` is divided into the part that depends only on the key, which XLA computes for a
whole rollout at once, and the remainder, which becomes a `NumpyProgram`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr, partial_eval_jaxpr_nounits
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.collectors.compiled_actor import ActorOutput
from plywise.core.devices import compile_in_background
from plywise.core.numpy_program import NumpyProgram, has_same_types, make_numpy_program
from plywise.core.prng import DUMMY_KEY

MIN_ROLLOUT_STEPS = 8
"""A shorter rollout does not recover the time of copying the policy and sampling the noise."""


class NumpyActor(NamedTuple):
    program: NumpyProgram
    sample_noise: Callable[[NDArray], list[Array]]
    output_structure: jax.tree_util.PyTreeDef
    policy_shapes: PyTree

    def accepts_policy(self, policy: PyTree) -> bool:
        """Returns whether `policy` has the shapes and dtypes that `act` was traced with."""
        return has_same_types(policy, self.policy_shapes)

    def begin_rollout(self, policy: PyTree, keys: NDArray) -> Callable[..., ActorOutput]:
        """Returns `act` for `policy`, as a function of the index into `keys` and the inputs."""
        arrays = [np.asarray(samples) for samples in self.sample_noise(keys)]
        noise = [[samples[index] for samples in arrays] for index in range(len(keys))]
        self.program.set_constants(policy)
        program, unflatten_outputs = self.program, self.output_structure.unflatten

        def act(step_index: int, *inputs: PyTree) -> ActorOutput:
            return unflatten_outputs(program(*noise[step_index], *jax.tree.leaves(inputs)))

        return act


def make_numpy_actor(
    act: jax.stages.Wrapped, policy_shapes: PyTree, inputs: tuple[PyTree, ...], rollout_steps: int
) -> NumpyActor | None:
    """Converts `act(policy, *inputs, key)`, or returns None where XLA is necessary or faster.

    The first of `inputs` is the carry.
    """
    if rollout_steps < MIN_ROLLOUT_STEPS or jax.config.jax_disable_jit:
        return None
    traced = act.trace(policy_shapes, *inputs, DUMMY_KEY)
    if not has_same_types(traced.out_info.carry, inputs[0]):
        return None
    is_unknown = [True] * (len(traced.jaxpr.in_avals) - 1) + [False]
    key_part, remainder, _, residuals = partial_eval_jaxpr_nounits(traced.jaxpr, is_unknown, True)
    # The other residuals are constants.
    noise_indices = [
        index
        for index, is_output in enumerate(np.eye(len(residuals), dtype=bool).tolist())
        if any(dce_jaxpr(key_part.jaxpr, is_output)[1])
    ]

    def sample_noise(key: Array) -> list[Array]:
        values = jaxpr_as_fun(key_part)(key)
        return [values[index] for index in noise_indices]

    def act_with_noise(policy: PyTree, noise: list[Array], *inputs: PyTree) -> list[Array]:
        values = dict(enumerate(jaxpr_as_fun(key_part)(DUMMY_KEY)))
        values.update(zip(noise_indices, noise, strict=True))
        return jaxpr_as_fun(remainder)(*values.values(), *jax.tree.leaves((policy, inputs)))

    noise_shapes = jax.eval_shape(sample_noise, DUMMY_KEY)
    traced_remainder = jax.jit(act_with_noise).trace(policy_shapes, noise_shapes, *inputs)
    program = make_numpy_program(traced_remainder)
    if program is None:
        return None
    keys = jax.ShapeDtypeStruct((rollout_steps, *DUMMY_KEY.shape), DUMMY_KEY.dtype)
    sample_rollout_noise = compile_in_background(jax.jit(jax.vmap(sample_noise)), keys)
    output_structure = jax.tree.structure(traced.out_info)
    return NumpyActor(program, sample_rollout_noise, output_structure, policy_shapes)
