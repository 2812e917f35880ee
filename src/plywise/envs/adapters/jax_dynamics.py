"""Adapts a JAX environment's keys and state to what a compiled loop and a checkpoint need.

A loop carries one dtype for each leaf of the state, and a checkpoint holds only plain arrays.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.domain_randomisation import (
    ParameterSampler,
    RandomisedDynamics,
    ResetFunction,
    StepFunction,
)

type KeyConverter = Callable[[PRNGKeyArray], Array]


def keep_philox_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Returns `key`. Philox compiles fastest, but samplers like `jax.random.poisson` reject it."""
    return key


def convert_to_threefry_key(key: PRNGKeyArray) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")


def convert_to_raw_key(key: PRNGKeyArray) -> Array:
    """Returns the uint32 pair of `jax.random.PRNGKey`, for code that treats a key as an array."""
    return jax.random.key_data(key)


KEY_CONVERTERS = keep_philox_key, convert_to_threefry_key, convert_to_raw_key


def _is_key_dtype(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def promote_dtype(current_dtype: np.dtype, next_dtype: np.dtype) -> np.dtype:
    """Returns the dtype for a leaf that a step maps from `current_dtype` to `next_dtype`."""
    if current_dtype == next_dtype:
        return current_dtype
    is_floating = [jnp.issubdtype(x, jnp.inexact) for x in (current_dtype, next_dtype)]
    if all(is_floating) or jnp.bool_ in (current_dtype, next_dtype):
        return jnp.promote_types(current_dtype, next_dtype)
    if any(is_floating):
        # JAX's type promotion would convert an int32 to float16.
        return jnp.promote_types(jnp.promote_types(current_dtype, next_dtype), jnp.float32)
    promoted_dtype = np.promote_types(current_dtype, next_dtype)
    is_available = (
        promoted_dtype.kind != "f"
        and jax.dtypes.canonicalize_dtype(promoted_dtype) == promoted_dtype
    )
    # No 32-bit dtype holds both int32 and uint32, and all later values come from the step.
    return promoted_dtype if is_available else next_dtype


class _Layout(NamedTuple):
    """The result of tracing the environment with one PRNG key type."""

    reset: ResetFunction
    step: StepFunction
    dtypes: list[Any]
    """The dtype of each leaf of the state, as the environment receives it."""


class JaxDynamics:
    """An environment's `reset` and `step`, over a state of plain arrays with fixed dtypes.

    Both are traced on first use, with the first of `key_converters` that they accept. Later calls
    reuse those traces.
    """

    def __init__(
        self,
        name: str,
        spec: Spec,
        parameters: PyTree,
        reset: ResetFunction,
        step: StepFunction,
        key_converters: tuple[KeyConverter, ...] = KEY_CONVERTERS,
        *,
        sample_parameters: ParameterSampler | None = None,
        fixed_parameters: Collection[str] = (),
    ):
        """With `sample_parameters`, each episode has its own parameters, and its state is a
        `RandomisedState`. The sampler must not replace any of `fixed_parameters`.
        """
        self._randomised_dynamics = None
        if sample_parameters:
            self._randomised_dynamics = RandomisedDynamics(
                name, reset, step, sample_parameters, fixed_parameters
            )
            reset, step = self._randomised_dynamics.reset, self._randomised_dynamics.step
        self._name, self._spec, self._parameters = name, spec, parameters
        self._reset, self._step, self._key_converters = reset, step, key_converters

    def reset(self, parameters: PyTree, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, time_step = self._layout.reset(parameters, key)
        return self.encode_state(state), time_step

    def step(
        self, parameters: PyTree, state: PyTree, action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree, TimeStep]:
        state, time_step = self._layout.step(parameters, self.decode_state(state), action, key)
        return self.encode_state(state), time_step

    def encode_state(self, state: PyTree) -> PyTree:
        """Converts the environment's own `state` to plain arrays of the fixed dtypes."""
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(
            structure,
            [
                jax.random.key_data(leaf) if _is_key_dtype(dtype) else jnp.asarray(leaf, dtype)
                for leaf, dtype in zip(leaves, self._layout.dtypes, strict=True)
            ],
        )

    def decode_state(self, state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(
            structure,
            [
                jax.random.wrap_key_data(leaf, dtype=dtype) if _is_key_dtype(dtype) else leaf
                for leaf, dtype in zip(leaves, self._layout.dtypes, strict=True)
            ],
        )

    def trace_functions(self) -> None:
        """Traces `reset` and `step`, so that errors are raised before the first call."""
        _ = self._layout

    @functools.cached_property
    def _layout(self) -> _Layout:
        errors = []
        for convert_key in self._key_converters:
            try:
                return self._infer_layout(convert_key)
            except Exception as error:
                # The environment can raise any exception for a key of the wrong type.
                if convert_key is not keep_philox_key:
                    errors.append(error)
        # An error for JAX's default key type is the one that the user can reproduce.
        raise errors[0]

    def _infer_layout(self, convert_key: KeyConverter) -> _Layout:
        @functools.partial(jax.jit, inline=True)
        def reset(parameters: PyTree, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
            return self._reset(parameters, convert_key(key))

        @functools.partial(jax.jit, inline=True)
        def step(
            parameters: PyTree, state: PyTree, action: Array, key: PRNGKeyArray
        ) -> tuple[PyTree, TimeStep]:
            return self._step(parameters, state, action, convert_key(key))

        key, codec = jax.eval_shape(wrap_key, DUMMY_KEY), self._spec.actions
        action = (
            jax.ShapeDtypeStruct((), np.int32)
            if codec.is_index
            else jax.ShapeDtypeStruct((len(codec.sizes) + codec.dimensions,), np.float32)
        )
        initial_state = jax.eval_shape(reset, self._parameters, key)[0]
        leaves, structure = jax.tree.flatten(initial_state)
        dtypes, tried_dtypes = [leaf.dtype for leaf in leaves], []
        # A promoted leaf can promote another in the next step.
        while dtypes not in tried_dtypes:
            tried_dtypes.append(dtypes)
            state = jax.tree.unflatten(
                structure,
                [
                    jax.ShapeDtypeStruct(leaf.shape, dtype)
                    for leaf, dtype in zip(leaves, dtypes, strict=True)
                ],
            )
            next_state = jax.eval_shape(step, self._parameters, state, action, key)[0]
            dtypes = self._promote_dtypes(state, next_state)
        if dtypes != tried_dtypes[-1]:
            raise UsageError(
                f"{self._name}'s step alternates the state between signed and unsigned dtypes, "
                f"{tried_dtypes[-1]} and {dtypes}; give each field one dtype"
            )
        if self._randomised_dynamics:
            self._randomised_dynamics.warn_of_unused_parameters(
                state,
                reset.trace(self._parameters, key).jaxpr.jaxpr,
                step.trace(self._parameters, state, action, key).jaxpr.jaxpr,
            )
        return _Layout(reset, step, dtypes)

    def _promote_dtypes(self, state: PyTree, next_state: PyTree) -> list[np.dtype]:
        structure: jax.tree_util.PyTreeDef = jax.tree.structure(state)
        next_structure = jax.tree.structure(next_state)
        if structure != next_structure:
            raise UsageError(
                f"{self._name}'s state must keep its pytree structure, but reset returns "
                f"{structure} and step returns {next_structure}"
            )
        dtypes = []
        pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(next_state), strict=True)
        for (path, leaf), next_leaf in pairs:
            has_key = _is_key_dtype(leaf.dtype) or _is_key_dtype(next_leaf.dtype)
            if leaf.shape != next_leaf.shape or (has_key and leaf.dtype != next_leaf.dtype):
                raise UsageError(
                    f"{self._name}'s state{jax.tree_util.keystr(path)} is "
                    f"{leaf.dtype}{list(leaf.shape)} after reset and "
                    f"{next_leaf.dtype}{list(next_leaf.shape)} after step; each field must keep "
                    "its shape, and a PRNG key must keep its key type"
                )
            dtypes.append(promote_dtype(leaf.dtype, next_leaf.dtype))
        return dtypes
