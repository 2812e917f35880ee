"""Converts between an Equinox module and its `FlatParameters`.

A module's constructor declares its parameters, and allocates nothing. `ParameterLayout` initialises
them all in one draw, and returns the module with each spec replaced by its array.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.flat_parameters import FlatParameters, Vector
from plywise.core.pytree import get_named_leaves


@dataclasses.dataclass(frozen=True)
class ParameterSpec:
    """A parameter array, initialised from a uniform distribution with `std` and `mean`."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0
    initialiser: Callable[[PRNGKeyArray], Vector] | None = None
    """If set, returns the flat initial values of this array, and optionally of the next ones."""


declare_parameter = cast(Callable[..., Array], ParameterSpec)
"""Returns a `ParameterSpec`, typed as the array that replaces it in a module's field."""


class ParameterLayout[Module]:
    """The position of each parameter of `module`, whose leaves are specs, in the flat vector."""

    def __init__(self, module: Module):
        self.module = module
        self._specs, self._structure = jax.tree.flatten(module)
        self.shapes = tuple((name, spec.shape) for name, spec in get_named_leaves(module).items())
        self._offsets = [0, *itertools.accumulate(math.prod(spec.shape) for spec in self._specs)]

    def init(self, key: PRNGKeyArray) -> FlatParameters[Module]:
        def expand_field(name: str) -> Vector:
            parts = [jnp.full(math.prod(spec.shape), getattr(spec, name)) for spec in self._specs]
            return jnp.concatenate(parts)

        uniforms = jax.random.uniform(key, (self._offsets[-1],), jnp.float32, -(3**0.5), 3**0.5)
        vector = uniforms * expand_field("std") + expand_field("mean")
        for spec, start in zip(self._specs, self._offsets, strict=False):
            if spec.initialiser:
                custom_values = spec.initialiser(jax.random.fold_in(key, start)).astype(jnp.float32)
                vector = jax.lax.dynamic_update_slice(vector, custom_values, (start,))
        return FlatParameters(vector, self.shapes)

    def assemble_module(self, arrays: Mapping[str, Array]) -> Module:
        """Returns the callable module with the `arrays` of `FlatParameters.split_arrays`."""
        return jax.tree.unflatten(self._structure, [arrays[name] for name, _ in self.shapes])

    def unflatten_parameters(self, parameters: FlatParameters[Module] | Vector) -> Module:
        """Returns the callable module with `parameters`, which may be just the vector."""
        (vector,) = jax.tree.leaves(parameters)
        return self.assemble_module(FlatParameters(vector, self.shapes).split_arrays())

    def get_slice(self, where: Callable[[Module], PyTree]) -> slice:
        """Returns the slice of the vector that holds `where(module)`, which must be contiguous."""
        indices = jax.tree.leaves(
            where(jax.tree.unflatten(self._structure, range(len(self._specs))))
        )
        if indices != list(range(indices[0], indices[-1] + 1)):
            names = [self.shapes[index][0] for index in indices]
            raise ValueError(f"where must select consecutive parameters, got {names}")
        return slice(self._offsets[indices[0]], self._offsets[indices[-1] + 1])
