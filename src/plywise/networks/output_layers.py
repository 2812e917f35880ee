"""Rescales the output layers of a module within its flat parameters."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from plywise.core.flat_parameters import FlatParameters
from plywise.networks.parameter_layout import ParameterLayout


class OutputLayers[Module]:
    """Consecutive linear heads, each of which has a scalar prediction as its last output."""

    def __init__(
        self,
        layout: ParameterLayout[Module],
        where: Callable[[Module], Sequence[eqx.Module | None]],
        output_axis: int = 0,
    ):
        """`where` selects the heads, whose arrays have one entry per output along `output_axis`."""
        self._slice = layout.get_slice(where)
        self.head_indices = np.concatenate(
            [
                np.where(
                    np.indices(spec.shape)[output_axis] == spec.shape[output_axis] - 1, index, -1
                ).ravel()
                for index, head in enumerate(where(layout.module))
                for spec in jax.tree.leaves(head)
            ]
        )
        """For each parameter of the heads, the head whose last output it feeds, or -1."""

    def scale_heads(
        self, parameters: FlatParameters[Module], factor: Array
    ) -> FlatParameters[Module]:
        """Multiplies the heads by `factor`, a scalar or one value per entry of `head_indices`."""
        return parameters.map_slice(self._slice, lambda x: x * factor)

    def shift_heads(
        self, parameters: FlatParameters[Module], shifts: Float[Array, " heads"]
    ) -> FlatParameters[Module]:
        """Adds `shifts` to the last output of each head that exists."""
        vector = parameters.vector
        for head_index in range(len(shifts)):
            # The bias of the last output is the head's last parameter.
            for index in np.flatnonzero(self.head_indices == head_index)[-1:]:
                vector = vector.at[self._slice.start + int(index)].add(shifts[head_index])
        return parameters.replace_vector(vector)
