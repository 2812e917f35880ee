"""Value heads, which interpret a network's outputs as a scalar or as a distribution of returns.

`outputs` has the batch axes, and one axis of length `size`: the last, or `axis` if a head has that
field. Values have only the batch axes, and targets broadcast against them.
"""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from plywise.maths.losses import ErrorLoss, compute_error_loss, compute_min_q

LINEAR_COEFFICIENT = 0.001


def compress_value(x: Array) -> Array:
    """Returns sign(x)(sqrt(|x| + 1) - 1) + 0.001x (Pohlen et al., 2018), stably near 0."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + LINEAR_COEFFICIENT * x


def expand_value(y: Array) -> Array:
    """Returns the inverse of `compress_value` at `y`."""
    # u = sqrt(|x| + 1) - 1 solves LINEAR_COEFFICIENT * u^2 + b * u = |y|. The standard quadratic
    # formula loses three digits in float32; this form avoids the cancellation.
    b = 1 + 2 * LINEAR_COEFFICIENT
    u = 2 * jnp.abs(y) / (b + jnp.sqrt(b**2 + 4 * LINEAR_COEFFICIENT * jnp.abs(y)))
    return jnp.sign(y) * u * (u + 2)


class ValueHead(Protocol):
    """The default methods are those of a head whose targets are scalars."""

    size: int
    """The number of network outputs per value."""

    def decode_value(self, outputs: Array) -> Float[Array, " *batch"]:
        """Returns the expected value that `outputs` predict."""

    def compute_loss(
        self, outputs: Array, target: Array, std: ArrayLike = 1.0
    ) -> Float[Array, " *batch"]:
        """Returns the loss. The error of a scalar output is measured in multiples of `std`."""

    def compute_target(self, reward: Array, discount: Array, next_outputs: Array) -> Array:
        """Returns the TD target `reward` + `discount` * V, for the critic with the minimum V.

        `next_outputs` has a leading axis of critics. `discount` is 0 after termination. For an
        n-step target, `reward` is the discounted sum of n rewards, and `discount` is gamma^n.
        """
        return reward + discount * compute_min_q(self.decode_value(next_outputs))

    def compute_error(self, outputs: Array, target: Array) -> Float[Array, " *batch"]:
        """Returns the nonnegative error that determines a replay priority."""
        return jnp.abs(self.decode_value(outputs) - target)

    def get_scalar_target(self, target: Array) -> Array:
        """Returns the part of `target` that a scalar output learns."""
        return jnp.zeros_like(target)

    def is_clipped(self, target: Array) -> Array:
        """Returns where `target` is outside the range that the head can represent."""
        return jnp.zeros(target.shape, bool)


@dataclasses.dataclass
class ScalarValueHead(ValueHead):
    """A single output, trained with half the squared error or with the Huber loss."""

    loss_name: ErrorLoss = "squared"
    axis: int = -1
    size: int = 1

    def decode_value(self, outputs: Array) -> Array:
        return outputs.squeeze(self.axis)

    def compute_loss(self, outputs: Array, target: Array, std: ArrayLike = 1.0) -> Array:
        return compute_error_loss(self.loss_name, (self.decode_value(outputs) - target) / std)

    def get_scalar_target(self, target: Array) -> Array:
        return target


@dataclasses.dataclass
class TwoHotValueHead(ValueHead):
    """`size` bins over [-limit, limit], evenly spaced after compression.

    Targets are interpolated and predictions averaged over the atoms' values, so the head learns
    the mean of random targets. With `compressed_mean`, both happen after compression, as in the
    MuZero paper, which biases that mean towards 0.
    """

    size: int
    limit: float
    compressed_mean: bool = False

    def _get_bin_spacing(self) -> Array:
        return 2 * compress_value(jnp.float32(self.limit)) / (self.size - 1)

    def _get_bin_offsets(self, template: Array) -> Array:
        offsets = jnp.arange(self.size, dtype=jnp.float32) - (self.size - 1) / 2
        return offsets.reshape((1,) * (template.ndim - 1) + (-1,))

    def _get_atoms(self, template: Array, shift: int = 0) -> Array:
        """Returns the atom `shift` bins above each bin, broadcastable to `template`."""
        return expand_value((self._get_bin_offsets(template) + shift) * self._get_bin_spacing())

    def encode_two_hot(self, x: Float[Array, " *batch"]) -> Float[Array, "*batch size"]:
        """Returns the distribution that interpolates `x` between its two nearest atoms."""
        x = jnp.clip(x, -self.limit, self.limit)[..., None]
        if self.compressed_mean:
            fractional_index = compress_value(x) / self._get_bin_spacing()
            return jnp.maximum(
                0.0, 1 - jnp.abs(fractional_index - self._get_bin_offsets(fractional_index))
            )
        lower_atoms, atoms, upper_atoms = (self._get_atoms(x, shift) for shift in (-1, 0, 1))
        lower_ramp, upper_ramp = (
            (x - lower_atoms) / (atoms - lower_atoms),
            (upper_atoms - x) / (upper_atoms - atoms),
        )
        return jnp.maximum(0.0, jnp.minimum(lower_ramp, upper_ramp))

    def decode_value(self, outputs: Array) -> Array:
        weights = jnp.exp(outputs - outputs.max(-1, keepdims=True))
        if self.compressed_mean:
            mean = (weights * self._get_bin_offsets(outputs)).sum(-1) / weights.sum(-1)
            return expand_value(mean * self._get_bin_spacing())
        # Opposite atoms are paired so that a symmetric distribution decodes to exactly 0.
        asymmetry = weights - weights[..., ::-1]
        return 0.5 * (asymmetry * self._get_atoms(outputs)).sum(-1) / weights.sum(-1)

    def compute_loss(self, outputs: Array, target: Array, std: ArrayLike = 1.0) -> Array:
        return _compute_cross_entropy(self.encode_two_hot(target), outputs, -1)

    def is_clipped(self, target: Array) -> Array:
        return jnp.abs(target) > 1.001 * self.limit


class OverflowValueHead(ValueHead):
    """`bins`, and a last output that learns the excess over `bins.limit` under squared error.

    The two means add up to the mean target, whatever its magnitude.
    """

    def __init__(self, bins: TwoHotValueHead):
        self.bins, self.size = bins, bins.size + 1

    def decode_value(self, outputs: Array) -> Array:
        return self.bins.decode_value(outputs[..., :-1]) + outputs[..., -1]

    def get_scalar_target(self, target: Array) -> Array:
        return target - target.clip(-self.bins.limit, self.bins.limit)

    def compute_loss(self, outputs: Array, target: Array, std: ArrayLike = 1.0) -> Array:
        overflow_loss = ScalarValueHead().compute_loss(
            outputs[..., -1:], self.get_scalar_target(target), std
        )
        return self.bins.compute_loss(outputs[..., :-1], target) + overflow_loss


class DistributionalValueHead(ValueHead):
    """The return distribution of C51 (Bellemare et al., 2017), over evenly spaced `atoms`.

    A target is a distribution, with its probabilities along `axis`, which must be negative.
    """

    def __init__(self, atoms: Float[Array, " size"], axis: int = -1):
        self.atoms, self.axis, self.size = atoms, axis, len(atoms)

    def _align_vector(self, vector: Float[Array, " size"], template: Array) -> Array:
        """Returns `vector` along `axis`, with the rank of `template`."""
        return jax.lax.broadcast_to_rank(vector.reshape(-1, *[1] * (-1 - self.axis)), template.ndim)

    def decode_value(self, outputs: Array) -> Array:
        probabilities = jax.nn.softmax(outputs, self.axis)
        return (probabilities * self._align_vector(self.atoms, outputs)).sum(self.axis)

    def compute_loss(self, outputs: Array, target: Array, std: ArrayLike = 1.0) -> Array:
        return _compute_cross_entropy(target, outputs, self.axis)

    def compute_error(self, outputs: Array, target: Array) -> Array:
        return self.compute_loss(outputs, target)

    def compute_target(self, reward: Array, discount: Array, next_outputs: Array) -> Array:
        if len(next_outputs) > 1:
            critic_index = self.decode_value(next_outputs).argmin(0, keepdims=True)
            next_outputs = jnp.take_along_axis(
                next_outputs, jnp.expand_dims(critic_index, self.axis), axis=0
            )
        probabilities = jax.nn.softmax(next_outputs[0], self.axis)
        reward, discount = (jnp.expand_dims(x, self.axis) for x in (reward, discount))
        return self.project_distribution(
            probabilities, reward + discount * self._align_vector(self.atoms, reward)
        )

    def project_distribution(self, probabilities: Array, source_values: Array) -> Array:
        """Projects `probabilities`, located at `source_values` of the same shape, onto `atoms`.

        Each probability is split linearly between the two nearest atoms.
        """
        atoms, last_index = self.atoms, self.size - 1
        positions = (source_values - atoms[0]) * (last_index / (atoms[-1] - atoms[0]))
        sources = probabilities, positions.clip(0, last_index)
        atom_indices = self._align_vector(jnp.arange(self.size, dtype=jnp.float32), probabilities)

        def add_source_atom(index: Array, total: Array) -> Array:
            probability, position = (
                jax.lax.dynamic_index_in_dim(x, index, x.ndim + self.axis) for x in sources
            )
            return total + probability * jnp.maximum(0, 1 - jnp.abs(position - atom_indices))

        return jax.lax.fori_loop(
            0, self.size, add_source_atom, jnp.zeros_like(probabilities), unroll=17
        )


def _compute_cross_entropy(probabilities: Array, logits: Array, axis: int) -> Array:
    return -(probabilities * jax.nn.log_softmax(logits, axis)).sum(axis)
