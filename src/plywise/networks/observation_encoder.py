"""Maps encoded observations of any space to a feature vector, with optional recurrent state."""

import collections
import math
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, PyTree

from plywise.core.action_codec import ActionCodec
from plywise.core.observation_codec import ObservationCodec, ObservationField
from plywise.core.spaces import assemble_value
from plywise.core.spec import Spec
from plywise.maths.running_statistics import Normaliser
from plywise.networks.custom_encoder import CustomEncoder, NetworkFactory
from plywise.networks.image_encoder import ImageEncoder, ImageLayout, ImageSpec, ImageStatistics
from plywise.networks.recurrent import GRU
from plywise.networks.resnet import ResNetConfig


class EncoderStatistics(NamedTuple):
    vector: Normaliser
    """The statistics of the standardised fields that are not images."""
    images: tuple[ImageStatistics, ...]
    """The statistics of each image field."""


class RecurrentCarry(NamedTuple):
    """The hidden state and the previous action, which are passed from one step to the next."""

    state: Float[Array, "*batch size"]
    action: Float[Array, "*batch action_features"]


class RecurrentInputs(NamedTuple):
    """The inputs of a recurrent network for a sequence, in addition to the observations."""

    state: Float[Array, "batch size"]
    """The hidden state before the first step."""
    actions: Float[Array, "time batch action_features"]
    """The previous action at each step."""
    is_first: Bool[Array, "time batch"]
    """True at the start of an episode, where the state and the previous action are zeroed."""


class EncodedField(NamedTuple):
    """How an encoder treats one field of the observation."""

    name: str
    kind: Literal["scaled", "binary", "image", "custom_image"]
    """A `custom_image` is a uint8 array that only a custom network receives."""
    input_size: int
    feature_size: int


class ObservationEncoder(eqx.Module):
    """Concatenates standardised vector fields, image features and an optional GRU state.

    A custom network replaces everything but the GRU.
    """

    images: tuple[ImageEncoder, ...]
    custom: CustomEncoder | None
    gru: GRU | None
    fields: tuple[EncodedField, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)
    """The number of features, including the `memory_size` entries of the GRU state."""
    memory_size: int = eqx.field(static=True)
    _codec: ObservationCodec = eqx.field(static=True)
    _actions: ActionCodec = eqx.field(static=True)
    _normalise: bool = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        layout: ImageLayout,
        *,
        normalise: bool,
        memory_size: int,
        scale_flags: bool = False,
        resnet: ResNetConfig | None = None,
        make_network: NetworkFactory | None = None,
        is_privileged: bool = False,
        layer_norm: bool = False,
    ):
        """`memory_size` is the size of the GRU state, or 0 for a feedforward encoder.

        With `scale_flags`, one-hot and binary fields are standardised like Box fields. With
        `make_network`, the arguments `layout`, `scale_flags` and `resnet` are ignored. Only with
        `is_privileged` does it read the entries in `spec.privileged_keys`. `layer_norm` applies to
        the dense layer of each image encoder.
        """
        self._codec = spec.observations if is_privileged else spec.actor_observations
        self._actions, self._normalise = spec.actions, normalise
        image_specs = ImageSpec.find_all(
            self._codec, "flat" if make_network else layout, is_board=spec.players > 1
        )
        images = {
            name: ImageEncoder(image, resnet, layer_norm=layer_norm)
            for name, image in image_specs.items()
        }

        def describe_field(field: ObservationField) -> EncodedField:
            name, size = field.leaf.name, spaces.flatdim(field.leaf.space)
            if name in images:
                return EncodedField(name, "image", size, images[name].dense.bias.shape[0])
            if make_network and field.in_bytes:
                return EncodedField(name, "custom_image", size, size)
            is_box = isinstance(field.leaf.space, spaces.Box)
            is_scaled = is_box or (scale_flags and not make_network)
            return EncodedField(name, "scaled" if is_scaled else "binary", size, size)

        self.images = tuple(images.values())
        self.fields = tuple(map(describe_field, self._codec.fields))
        self.custom = self._make_custom_encoder(make_network) if make_network else None
        size = self.custom.size if self.custom else sum(x.feature_size for x in self.fields)
        self.gru = GRU(size + spec.actions.feature_size, memory_size) if memory_size else None
        self.size, self.memory_size = size + memory_size, memory_size

    def _make_custom_encoder(self, make_network: NetworkFactory) -> CustomEncoder:
        # An agent may be built while another function is being traced.
        with jax.ensure_compile_time_eval():
            zero_row = jnp.asarray(np.zeros((1, self._codec.width), self._codec.dtype))
            batch = self._decode_observations(self.init_statistics(), zero_row)
            return CustomEncoder(make_network, jax.tree.map(lambda x: jnp.zeros_like(x[0]), batch))

    @property
    def input_descriptions(self) -> dict[str, str]:
        """The inferred layout of each image field, by name."""
        names = (field.name for field in self.fields if field.kind == "image")
        return {name: x.spec.description for name, x in zip(names, self.images, strict=True)}

    @property
    def raw_size(self) -> int:
        """The size of the result of `normalise_raw_inputs`."""
        sizes = [x.input_size for x in self.fields if x.kind in ("scaled", "binary")]
        return sum(sizes + [math.prod(x.spec.shape) for x in self.images if not x.convolutions])

    def init_statistics(self) -> EncoderStatistics:
        scaled_size = sum(field.input_size for field in self.fields if field.kind == "scaled")
        image_statistics = (encoder.init_statistics() for encoder in self.images)
        return EncoderStatistics(Normaliser.init(scaled_size), tuple(image_statistics))

    def _partition_fields(self, rows: Array) -> tuple[Array, list[Array], list[Array]]:
        """Splits `rows` into the values to standardise, unscaled binary fields and images."""
        parts = collections.defaultdict(list, scaled=[jnp.zeros((*rows.shape[:-1], 0))])
        for field, (_, part) in zip(self.fields, self._codec.split_fields(rows), strict=True):
            parts[field.kind].append(part if field.kind == "image" else part.astype(jnp.float32))
        return jnp.concatenate(parts["scaled"], axis=-1), parts["binary"], parts["image"]

    def _decode_observations(self, statistics: EncoderStatistics, rows: Array) -> PyTree:
        """Returns `rows` structured like the space: Boxes standardised, images in [0, 1]."""
        vector = self._partition_fields(rows)[0]
        vector, values = statistics.vector(vector) if self._normalise else vector, []
        for encoded_field, (field, part) in zip(
            self.fields, self._codec.split_fields(rows), strict=True
        ):
            if encoded_field.kind == "custom_image":
                part = part / np.float32(255)
            elif encoded_field.kind == "scaled":
                part, vector = jnp.split(vector, [part.shape[1]], axis=1)
            values.append(part if field.one_hot else part.reshape(-1, *field.leaf.space.shape))
        return assemble_value(self._codec.space, iter(values))

    def update_statistics(
        self, statistics: EncoderStatistics, rows: Float[Array, "time envs _"]
    ) -> EncoderStatistics:
        if not self._normalise:
            return statistics
        vector, _, images = self._partition_fields(rows)
        image_statistics = (
            encoder.update_statistics(old_statistics, flat_image)
            for old_statistics, encoder, flat_image in zip(
                statistics.images, self.images, images, strict=True
            )
        )
        vector = vector.reshape(rows.shape[0] * rows.shape[1], vector.shape[-1])
        return EncoderStatistics(
            statistics.vector.update_statistics(vector), tuple(image_statistics)
        )

    def compute_features(
        self, statistics: EncoderStatistics, rows: Array
    ) -> Float[Array, "batch features"]:
        """Returns the feedforward features of `rows`, a batch of encoded observations."""
        if self.custom:
            return self.custom(self._decode_observations(statistics, rows))
        vector, binary_fields, images = self._partition_fields(rows)
        image_inputs = zip(self.images, statistics.images, images, strict=True)
        parts = [statistics.vector(vector) if self._normalise else vector, *binary_fields]
        parts += [encoder(moments, image) for encoder, moments, image in image_inputs]
        return jnp.concatenate(parts, axis=-1)

    def __call__(
        self, statistics: EncoderStatistics, rows: Array, recurrent_inputs: RecurrentInputs | None
    ) -> Float[Array, "time batch features"]:
        """Returns the features of `rows` [time, batch, width].

        If `recurrent_inputs` is given, the new hidden state is appended to each step's features.
        """
        features = self.compute_features(statistics, rows.reshape(-1, rows.shape[-1]))
        features = features.reshape(*rows.shape[:2], -1)
        if self.gru is None or recurrent_inputs is None:
            return features
        state, actions, is_first = recurrent_inputs
        inputs = jnp.concatenate([features, jnp.where(is_first[..., None], 0.0, actions)], axis=-1)
        return jnp.concatenate([features, self.gru(inputs, is_first, state)], axis=-1)

    def normalise_raw_inputs(
        self, statistics: EncoderStatistics, rows: Array
    ) -> Float[Array, "batch raw_size"]:
        """Returns the normalised observations in `rows`, omitting downsampled images."""
        vector, binary_fields, images = self._partition_fields(rows)
        image_inputs = zip(self.images, statistics.images, images, strict=True)
        small_images = [
            encoder.normalise_image(image_statistics, flat_image).reshape(flat_image.shape)
            for encoder, image_statistics, flat_image in image_inputs
            if not encoder.convolutions
        ]
        return jnp.concatenate([statistics.vector(vector), *binary_fields, *small_images], axis=-1)

    def encode_by_field(
        self, statistics: EncoderStatistics, rows: Array
    ) -> dict[str, tuple[Array, Array]]:
        """Returns (features, normalised input) for each field name. Requires `scale_flags`."""
        vector, _, images = self._partition_fields(rows)
        vector = statistics.vector(vector) if self._normalise else vector
        image_inputs = zip(
            self.input_descriptions, self.images, statistics.images, images, strict=True
        )
        outputs = {
            name: (
                encoder(image_statistics, flat_image),
                encoder.normalise_image(image_statistics, flat_image).reshape(flat_image.shape),
            )
            for name, encoder, image_statistics, flat_image in image_inputs
        }
        for name, kind, size, _ in self.fields:
            if kind != "image":
                outputs[name], vector = (vector[:, :size],) * 2, vector[:, size:]
        return outputs

    def init_carry(self, num_envs: int) -> RecurrentCarry | None:
        if not self.memory_size:
            return None
        return RecurrentCarry(
            jnp.zeros((num_envs, self.memory_size)),
            jnp.zeros((num_envs, self._actions.feature_size)),
        )

    def step(
        self,
        statistics: EncoderStatistics,
        rows: Array,
        carry: RecurrentCarry | None,
    ) -> Float[Array, "batch features"]:
        """Returns the features of one time step, `rows` [batch, width], continuing from `carry`."""
        recurrent_inputs = carry and RecurrentInputs(
            carry.state, carry.action[None], jnp.zeros((1, len(rows)), bool)
        )
        return self(statistics, rows[None], recurrent_inputs)[0]

    def make_next_carry(
        self, features: Float[Array, "batch features"], action: Array
    ) -> RecurrentCarry | None:
        """Returns the carry that follows `features` and `action`, or None if feedforward."""
        if not self.memory_size:
            return None
        return RecurrentCarry(
            features[:, -self.memory_size :], encode_action_features(self._actions, action)
        )


def encode_action_features(codec: ActionCodec, action: Array) -> Array:
    """Returns one-hot vectors for `action`, then its continuous values, clipped to the bounds."""
    indices, continuous_values = codec.split_components(action)
    one_hots = [jax.nn.one_hot(indices[..., index], size) for index, size in enumerate(codec.sizes)]
    limit = jnp.broadcast_to(np.where(codec.is_bounded, 1.0, np.inf), continuous_values.shape)
    return jnp.concatenate([*one_hots, continuous_values.clip(-limit, limit)], axis=-1)
