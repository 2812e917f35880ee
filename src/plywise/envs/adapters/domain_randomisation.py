"""Domain randomisation: each episode of a JAX environment has its own parameters.

The sampled parameters are part of the episode's state, so collection, search, evaluation and
checkpoints need no special handling.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.core.pytree import get_named_leaves
from plywise.core.timestep import TimeStep

type ResetFunction = Callable[[PyTree, PRNGKeyArray], tuple[PyTree, TimeStep]]
"""Maps parameters and a key to a state and its time step."""
type StepFunction = Callable[[PyTree, PyTree, Array, PRNGKeyArray], tuple[PyTree, TimeStep]]
"""Maps parameters, a state, an encoded action and a key to the next state and its time step."""
type ParameterSampler = Callable[[PRNGKeyArray, PyTree], PyTree]
"""Maps a key and the default parameters to the parameters of one episode."""

logger = logging.getLogger("plywise")


class RandomisedState(NamedTuple):
    inner: PyTree
    parameters: dict[str, Array]
    """Only the leaves that the sampler replaced, by path, so that a large model is not copied."""


def split_episode_state(default_parameters: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    """Returns an episode's parameters and the environment's own state, randomised or not."""
    if not isinstance(state, RandomisedState):
        return default_parameters, state
    leaves = get_named_leaves(default_parameters) | state.parameters
    return jax.tree.unflatten(jax.tree.structure(default_parameters), leaves.values()), state.inner


class RandomisedDynamics:
    """Calls `sample_parameters` at each reset, and passes the result to `reset` and `step`."""

    def __init__(
        self,
        name: str,
        reset: ResetFunction,
        step: StepFunction,
        sample_parameters: ParameterSampler,
        fixed_names: Collection[str] = (),
    ):
        """`fixed_names` are the parameters that must be equal in all episodes."""
        self._name, self._reset, self._step = name, reset, step
        self._sample_parameters, self._fixed_names = sample_parameters, fixed_names

    def reset(self, parameters: PyTree, key: PRNGKeyArray) -> tuple[RandomisedState, TimeStep]:
        parameter_key, reset_key = jax.random.split(key)
        # The sampler gets new containers, which it may modify in place.
        default_copy = jax.tree.map(lambda leaf: leaf, parameters)
        episode_parameters = self._sample_parameters(parameter_key, default_copy)
        replaced_leaves = self._get_replaced_leaves(parameters, episode_parameters)
        state, time_step = self._reset(episode_parameters, reset_key)
        return RandomisedState(state, replaced_leaves), time_step

    def step(
        self, parameters: PyTree, state: RandomisedState, action: Array, key: PRNGKeyArray
    ) -> tuple[RandomisedState, TimeStep]:
        next_state, time_step = self._step(*split_episode_state(parameters, state), action, key)
        return state._replace(inner=next_state), time_step

    def _get_replaced_leaves(self, defaults: PyTree, sample: PyTree) -> dict[str, Array]:
        """Returns the leaves of `sample` that are not those of `defaults`, and validates them."""
        subject = f"the domain randomisation of {self._name}"
        structure: jax.tree_util.PyTreeDef
        expected_structure, structure = map(jax.tree.structure, (defaults, sample))
        if structure != expected_structure:
            raise UsageError(
                f"{subject} must return parameters with the pytree structure of the defaults, "
                f"{expected_structure}, got {structure}"
            )
        default_leaves = get_named_leaves(defaults)
        replaced_leaves = {
            path: leaf
            for path, leaf in get_named_leaves(sample).items()
            if leaf is not default_leaves[path]
        }
        for path, leaf in replaced_leaves.items():
            if path in self._fixed_names:
                raise UsageError(f"{subject} must not replace {path}, which all episodes share")
            if np.shape(leaf) != (expected_shape := np.shape(default_leaves[path])):
                raise UsageError(
                    f"{subject} must return the parameters of one instance, but {path} has shape "
                    f"{np.shape(leaf)} instead of {expected_shape}"
                )
        return replaced_leaves

    def warn_of_unused_parameters(self, state: RandomisedState, reset: Jaxpr, step: Jaxpr) -> None:
        """Names the randomised parameters of `state` that neither traced function reads."""
        first_index = len(jax.tree.leaves(state.inner))
        paths = list(state.parameters)
        for jaxpr in reset, step:
            operands = (operand for equation in jaxpr.eqns for operand in equation.invars)
            use_counts = Counter(map(id, (*operands, *jaxpr.outvars)))
            # Each parameter has one use as an output, in the state.
            outputs = dict(zip(state.parameters, jaxpr.outvars[first_index:], strict=False))
            paths = [path for path in paths if use_counts[id(outputs[path])] == 1]
        if paths:
            logger.warning(
                "the domain randomisation of %s has no effect on %s, which neither reset nor step "
                "reads; randomise the values that are derived from it instead",
                self._name,
                ", ".join(paths),
            )
