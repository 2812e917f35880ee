"""A content-addressed memory that overwrites its least-used row (Wayne et al., 2018)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Attention = Float[Array, "batch heads rows"]


def _normalise_l2(x: Array, axis: int) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(axis, keepdims=True) + 1e-8)


class ExternalMemory(NamedTuple):
    contents: Float[Array, "batch size rows"]
    usage: Float[Array, "batch rows"]
    """The decayed read weight of each row, or 0 if the row is empty."""

    def read_rows(self, queries: Float[Array, "batch heads size+1"]) -> tuple[Array, Attention]:
        """Returns the concatenated readouts and the attention weights for `queries`.

        Each query is a key followed by a strength. An empty memory returns zeros.
        """
        keys, strengths = (
            _normalise_l2(queries[..., :-1], -1),
            1 + jax.nn.softplus(queries[..., -1:]),
        )
        similarities, is_filled = keys @ _normalise_l2(self.contents, 1), (self.usage > 0)[:, None]
        attention = jax.nn.softmax(jnp.where(is_filled, strengths * similarities, -1e9)) * is_filled
        return (attention @ self.contents.mT).reshape(len(keys), -1), attention

    def add_usage(self, attention: Attention) -> Self:
        return self._replace(usage=self.usage + jax.lax.stop_gradient(attention).sum(1))

    def write_row(self, row: Float[Array, "batch size"], write_mask: Array) -> Self:
        """Writes `row` over the least-used row of each batch element where `write_mask` is true."""
        row_count = self.usage.shape[1]
        is_target = (jnp.arange(row_count)[None] == self.usage.argmin(1)[:, None]) & write_mask[
            :, None
        ]
        contents = jnp.where(
            is_target[:, None], jax.lax.stop_gradient(row)[..., None], self.contents
        )
        # With an initial usage of 1, a new row in a full memory would be the next one overwritten.
        initial_usage = jnp.maximum(self.usage.max(1, keepdims=True), 1.0)
        return type(self)(
            contents, jnp.where(is_target, initial_usage, self.usage * (1 - 1 / row_count))
        )
