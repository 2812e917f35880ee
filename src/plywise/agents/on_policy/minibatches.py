"""Splits a trajectory into sequences, and samples shuffled minibatches of them."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from plywise.core.devices import prevent_fusion
from plywise.core.pytree import PackedLayout
from plywise.core.sharding import replicate_tree, require_divisible, shard_batch
from plywise.core.timestep import Transition
from plywise.networks.observation_encoder import RecurrentInputs


class SequenceSamples(Protocol):
    """A pytree of per-step arrays. These two are None unless the network is recurrent."""

    @property
    def previous_action(self) -> Float[Array, "*batch features"] | None: ...

    @property
    def is_first(self) -> Bool[Array, " *batch"] | None: ...


class TrainingSamples(NamedTuple):
    """The per-step inputs of the loss, except for the observation."""

    action_mask: Bool[Array, "*batch values"]
    discrete_actions: Int[Array, "*batch components"]
    continuous_actions: Float[Array, "*batch dimensions"]
    log_probability: Float[Array, " *batch"]
    advantage: Float[Array, " *batch"]
    value_target: Float[Array, " *batch"]
    """Normalised by the policy's `ValueScale`."""
    previous_action: Float[Array, "*batch features"] | None = None
    is_first: Bool[Array, " *batch"] | None = None


class Minibatch[Samples](NamedTuple):
    observation: Array
    """Shape [time, sequences, features]."""
    samples: Samples
    """Leading axis [time * sequences]."""
    recurrent_inputs: tuple[RecurrentInputs | None, ...]
    """One entry per network."""


class SequenceDataset[Samples: SequenceSamples]:
    """Splits [time, envs] into sequences of `length` steps, which is 1 unless recurrent."""

    def __init__(
        self,
        observation: Array,
        samples: Samples,
        states: tuple[Array | None, ...],
        length: int,
    ):
        """Packs the arrays. `states` holds each network's recurrent state per step, or None."""

        def split_sequences(x: Array) -> Array:
            sequences = x.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2)
            return sequences.reshape(-1, length, x.shape[-1])

        # Each device copies the rollout once, so that shuffled minibatches need no communication.
        observation, samples, states = replicate_tree((observation, samples, states))
        self._packed_layout = PackedLayout(samples, batch_ndim=2)
        initial_states = jax.tree.map(lambda state: split_sequences(state)[:, 0], states)
        self._arrays = (
            split_sequences(observation),
            split_sequences(self._packed_layout.pack_tree(samples)),
            initial_states,
        )
        self.sequence_count = len(self._arrays[0])

    def get_minibatch(self, indices: Int[Array, " sequences"] | None = None) -> Minibatch[Samples]:
        """Returns the sequences at `indices`, or all sequences if `indices` is None."""

        def gather_sequences(x: Array) -> Array:
            assert indices is not None
            # JAX 0.11 cannot index an array that a `shard_map`, as in `map_tasks`, closes over.
            return jnp.take(x, indices, axis=0, mode="clip")

        require_divisible(
            self.sequence_count if indices is None else len(indices),
            "the minibatch size (num_envs * rollout_steps / the number of minibatches, and "
            "divided by sequence_length if recurrent)",
        )
        indices = shard_batch(indices)
        arrays = self._arrays if indices is None else jax.tree.map(gather_sequences, self._arrays)
        arrays = shard_batch(arrays)
        observation, packed_samples = (x.swapaxes(0, 1) for x in arrays[:2])
        samples = self._packed_layout.unpack_tree(packed_samples)
        recurrent_inputs = (
            None
            if state is None
            else RecurrentInputs(state, samples.previous_action, samples.is_first)
            for state in arrays[2]
        )
        flat_samples = self._packed_layout.unpack_tree(
            packed_samples.reshape(-1, packed_samples.shape[-1])
        )
        return Minibatch(observation, flat_samples, tuple(recurrent_inputs))


def find_episode_starts(trajectory: Transition) -> Bool[Array, "time envs"]:
    """Returns the steps that follow an episode's end, at which the recurrent state is reset."""
    # If the first step starts an episode, its stored recurrent state is already zero.
    return jnp.pad((trajectory.terminated | trajectory.truncated)[:-1], ((1, 0), (0, 0)))


def count_minibatches(step_count: int, batch_size: int, sequence_steps: int) -> int:
    """Returns the number of minibatches of about `batch_size` in a rollout of `step_count`."""
    return min(max(1, round(step_count / batch_size)), step_count // sequence_steps)


def sample_minibatch_indices(
    key: PRNGKeyArray, sequence_count: int, epochs: int, minibatch_count: int
) -> Int[Array, "updates sequences"] | None:
    """Returns the sequence indices of every minibatch of every epoch, or None for a full batch.

    Each epoch contains every index once, except for a random remainder. On a CPU, a sort-based
    shuffle takes longer than several updates. Two random rotations, each followed by a fixed
    permutation, select one of `sequence_count ** 2` orders instead.
    """
    if minibatch_count == 1:
        return None
    permutation = jnp.asarray(np.random.default_rng(0).permutation(sequence_count), jnp.int32)
    order = jnp.arange(sequence_count - sequence_count % minibatch_count)[None]
    for rotation in prevent_fusion(jax.random.randint(key, (2, epochs, 1), 0, sequence_count)):
        # Indexing adds `sequence_count` to a negative index, which is cheaper than a division.
        order = permutation[order + rotation - sequence_count]
    return order.reshape(epochs * minibatch_count, -1)
