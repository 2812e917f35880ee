"""Removes the leaves of a JAX environment's state that no later time step depends on.

A physics state consists mostly of quantities that each step recomputes. Without them, XLA drops the
code that computes them only for storage, and loops and checkpoints carry far fewer arrays.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from plywise.core.timestep import TimeStep


class StatePruner:
    """Finds the live leaves of a state by dead-code elimination on the traced step."""

    def __init__(
        self,
        step: Callable[..., tuple[PyTree, TimeStep]],
        state: PyTree,
        *arguments: PyTree,
        is_kept: Callable[[jax.tree_util.KeyPath], bool],
    ):
        """Traces `step(state, *arguments)`. Leaves whose path satisfies `is_kept` always remain."""
        leaves_with_paths, self._structure = jax.tree.flatten_with_path(state)
        self._shapes = [leaf for _, leaf in leaves_with_paths]
        jaxpr = jax.make_jaxpr(step)(state, *arguments).jaxpr
        time_step_flags = [True] * (len(jaxpr.outvars) - len(self._shapes))
        self._is_live = [is_kept(path) for path, _ in leaves_with_paths]
        # A leaf is live if the time step or a live leaf of the next state depends on it.
        while True:
            is_read = dce_jaxpr(jaxpr, self._is_live + time_step_flags)[1]
            is_live = [x or y for x, y in zip(self._is_live, is_read, strict=False)]
            if is_live == self._is_live:
                break
            self._is_live = is_live

    def prune_state(self, state: PyTree) -> PyTree:
        """Returns `state` with None for each leaf that is not live."""
        leaves = zip(jax.tree.leaves(state), self._is_live, strict=True)
        return jax.tree.unflatten(
            self._structure, [x if is_live else None for x, is_live in leaves]
        )

    def restore_state(self, pruned_state: PyTree) -> PyTree:
        """Returns `pruned_state` with zeros for the removed leaves."""
        live_leaves = iter(jax.tree.leaves(pruned_state))
        leaves = [
            next(live_leaves) if is_live else jnp.zeros(shape.shape, shape.dtype)
            for shape, is_live in zip(self._shapes, self._is_live, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)
