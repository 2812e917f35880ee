"""A replay buffer that runs as separate programs, and samples several minibatches per call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.devices import CompilerOptions
from plywise.core.prng import KeyData, offset_key, split_update_key
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.samplers import ReplayState
from plywise.replay.windows import Windows


class StatefulReplayBuffer:
    """A `ReplayBuffer` with its `state`, whose arrays each modifying call donates."""

    state: ReplayState | None = None

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_count: int,
        compiler_options: CompilerOptions | None = None,
    ):
        def sample_batches(state: ReplayState, key: KeyData) -> tuple[Windows, Array]:
            keys = offset_key(key, jnp.arange(batch_count))
            return jax.lax.map(
                lambda batch_key: buffer.sample(state, split_update_key(batch_key)[0]), keys
            )

        def write_back_batches(
            state: ReplayState, sampled_batches: tuple, feedback: tuple, used_batch_count: Array
        ) -> ReplayState:
            def write_batch(index: Array, state: ReplayState) -> ReplayState:
                (windows, indices), batch_feedback = jax.tree.map(
                    lambda x: x[index], (sampled_batches, feedback)
                )
                return buffer.write_back(state, indices, windows, *batch_feedback)

            return jax.lax.fori_loop(np.int32(0), used_batch_count, write_batch, state)

        jit = partial(jax.jit, compiler_options=compiler_options)
        self.batch_count, self._sample = batch_count, jit(sample_batches)
        self._add, self._write_back = (
            jit(function, donate_argnums=0) for function in (buffer.add, write_back_batches)
        )

    def add_trajectory(self, trajectory: Transition, valid_mask: NDArray | None = None) -> None:
        self.state = self._add(self.state, trajectory, valid_mask)

    def sample(self, key: KeyData) -> Windows:
        """Returns `batch_count` stacked minibatches, for consecutive update keys from `key`."""
        self._sampled_batches = self._sample(self.state, key)
        return self._sampled_batches[0]

    def write_back(self, feedback: PyTree, used_batch_count: np.int32) -> None:
        """Writes any `(errors, extras)` to the first `used_batch_count` minibatches of `sample`.

        No transition is added after `sample`, so their indices are still valid.
        """
        if jax.tree.leaves(feedback):
            self.state = self._write_back(
                self.state, self._sampled_batches, feedback, used_batch_count
            )
