"""Stores all parameters of a network in one flat vector.

One vector needs one argument, and one kernel each to initialise, optimise and average, whereas a
pytree needs one per layer. For small networks that overhead exceeds the arithmetic.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Vector = Float[Array, "*batch parameters"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatParameters[Module]:
    """The parameters of a `Module`, or their gradient or moments, as a pytree with one leaf.

    It holds no code and no options, so it is valid for any module with the same `shapes`.
    """

    vector: Vector
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})
    """The name and shape of each array, in the order of `vector`."""

    def replace_vector(self, vector: Vector) -> Self:
        return type(self)(vector, self.shapes)

    def map_slice(self, region: slice, function: Callable[[Vector], Vector]) -> Self:
        """Returns a copy with `function` applied to `vector[region]`."""
        values = function(self.vector[region])
        return self.replace_vector(
            jax.lax.dynamic_update_slice(self.vector, values, [region.start])
        )

    def split_arrays(self) -> dict[str, Array]:
        """Returns the arrays by name, with any batch axes first. A NumPy vector gives views."""
        ends = list(itertools.accumulate(math.prod(shape) for _, shape in self.shapes))
        split = np.split if isinstance(self.vector, np.ndarray) else jnp.split
        parts = zip(self.shapes, split(self.vector, ends[:-1], axis=-1), strict=True)
        return {name: part.reshape(part.shape[:-1] + shape) for (name, shape), part in parts}
