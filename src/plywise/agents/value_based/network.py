"""The Q-network: an observation encoder and an MLP, optionally duelling and noisy."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.value_based.options import QNetworkOptions
from plywise.core.flat_parameters import FlatParameters
from plywise.core.prng import sample_normal
from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.mlp import MLP, Activation, Features, Linear, apply_layers
from plywise.networks.observation_encoder import ObservationEncoder
from plywise.networks.parameter_layout import ParameterLayout, declare_parameter

QOutputs = Float[Array, "actions value_outputs batch"]
"""The inputs of a value head: one Q-value, or the logits of the atoms, for each action."""


class NoiseScale(eqx.Module):
    """The learned standard deviations of a noisy linear layer (Fortunato et al., 2018)."""

    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, "outputs 1"]

    def __init__(self, input_size: int, output_size: int, noise_scale: float):
        initial_std = noise_scale / input_size**0.5
        self.weight = declare_parameter((output_size, input_size), mean=initial_std)
        self.bias = declare_parameter((output_size, 1), mean=initial_std)

    def apply_noisy_layer(self, layer: Linear, noise: Array, x: Features) -> Features:
        """Returns `layer(x)` with factorised `noise`: that of the inputs, then of the outputs."""
        input_noise, output_noise = noise[: len(x)], noise[len(x) :]
        return layer(x) + output_noise * (apply_linear(self.weight, input_noise * x) + self.bias)


class QNetwork(eqx.Module):
    encoder: ObservationEncoder
    mlp: MLP
    """With `is_duelling`, its first outputs are the state value, and the others advantages."""
    noise_scales: tuple[NoiseScale, ...]
    """One per layer of `mlp`, or empty unless the network is noisy."""
    value_size: int = eqx.field(static=True)
    is_duelling: bool = eqx.field(static=True)

    def __init__(
        self,
        encoder: ObservationEncoder,
        hidden_sizes: Sequence[int],
        activation: Activation,
        options: QNetworkOptions,
        action_count: int,
        *,
        value_size: int = 1,
        noise_scale: float = 0.0,
    ):
        """Has `value_size` outputs per action. A positive `noise_scale` makes the MLP noisy."""
        self.encoder, self.value_size, self.is_duelling = encoder, value_size, options.duelling
        sizes = [encoder.size, *hidden_sizes, (action_count + options.duelling) * value_size]
        self.mlp = MLP(sizes, activation, output_scale=0.1, layer_norm=options.layer_norm)
        self.noise_scales = tuple(
            NoiseScale(*pair, noise_scale) for pair in itertools.pairwise(sizes) if noise_scale
        )

    def sample_noise(self, key: PRNGKeyArray, sample_count: int) -> list[Array] | None:
        """Returns each layer's noise, [inputs + outputs, sample_count], or None unless noisy."""
        if not self.noise_scales:
            return None
        end_indices = np.cumsum([sum(scale.weight.shape) for scale in self.noise_scales]).tolist()
        samples = sample_normal(key, (end_indices[-1] * sample_count,)).reshape(-1, sample_count)
        return jnp.split(jnp.sign(samples) * jnp.sqrt(jnp.abs(samples)), end_indices[:-1])

    def __call__(
        self, features: Float[Array, "batch features"], noise: list[Array] | None = None
    ) -> QOutputs:
        """Evaluates the encoder's `features`. `noise` has one sample, or one for each row."""
        layers: Sequence[Callable[[Features], Features]] = self.mlp.layers
        if noise:
            layers = [
                partial(scale.apply_noisy_layer, layer, layer_noise)
                for scale, layer, layer_noise in zip(
                    self.noise_scales, self.mlp.layers, noise, strict=True
                )
            ]
        outputs = apply_layers(layers, features.T, self.mlp.activation, self.mlp.norms)
        outputs = outputs.reshape(-1, self.value_size, len(features))
        if not self.is_duelling:
            return outputs
        value, advantages = jnp.split(outputs, [1])
        return advantages + (value - advantages.mean(0, keepdims=True))


def rescale_q_values(
    layout: ParameterLayout[QNetwork],
    parameters: FlatParameters[QNetwork],
    factor: Array,
    shift: Array,
) -> FlatParameters[QNetwork]:
    """Returns `parameters` with each output changed to `factor` * output + `shift`."""
    # A duelling network's centring removes the shift of the advantages, and keeps the value's.
    parameters = parameters.map_slice(
        layout.get_slice(lambda x: x.mlp.layers[-1].weight), lambda x: factor * x
    ).map_slice(layout.get_slice(lambda x: x.mlp.layers[-1].bias), lambda x: factor * x + shift)
    if not layout.module.noise_scales:
        return parameters
    return parameters.map_slice(
        layout.get_slice(lambda x: x.noise_scales[-1]), lambda x: factor * x
    )
