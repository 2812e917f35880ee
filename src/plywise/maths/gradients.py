"""Gradient scaling and gradient accumulation."""

from collections.abc import Callable
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from plywise.core.devices import prevent_fusion


def scale_gradient(x: Array, scale: Array | float) -> Array:
    """Returns `x` unchanged, with its gradient multiplied by `scale`."""
    return scale * x + lax.stop_gradient((1 - scale) * x)


def stop_gradient_where[Tree](condition: Array, tree: Tree) -> Tree:
    """Returns `tree`, with a gradient of 0 where `condition`, even if the loss is not finite."""
    return jax.tree.map(lambda x: jnp.where(condition, lax.stop_gradient(x), x), tree)


def average_over_chunks(compute_mean: Callable[..., PyTree], *chunks: PyTree) -> PyTree:
    """Returns the mean of `compute_mean` over the leading axis of `chunks`, one chunk at a time.

    For equally large chunks of a batch, that is the batch's mean: gradient accumulation.
    """

    def add_chunk(totals: PyTree, chunk: tuple[PyTree, ...]) -> tuple[PyTree, None]:
        # Fused into the addition, the concatenation of a gradient is not vectorised.
        return jax.tree.map(jnp.add, totals, prevent_fusion(compute_mean(*chunk))), None

    compute_mean, chunk_count = jax.jit(compute_mean), len(jax.tree.leaves(chunks)[0])
    shapes = jax.eval_shape(compute_mean, *jax.tree.map(itemgetter(0), chunks))
    totals, _ = lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, shapes), chunks)
    return jax.tree.map(lambda total: total / chunk_count, totals)
