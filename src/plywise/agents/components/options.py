"""Options that the model-free algorithms share: curiosity, networks, entropy and target noise."""

import abc
import dataclasses
from typing import Literal

from plywise.agents.options import EncoderOptions, LearningOptions
from plywise.core.agent import Agent
from plywise.core.errors import UsageError
from plywise.core.option_conditions import (
    HAS_CONTINUOUS_ACTIONS,
    HAS_DISCRETE_ACTIONS,
    differs_from,
    is_set,
)
from plywise.core.options import OptionGroup, Options, option
from plywise.core.spec import Spec
from plywise.networks.mlp import Activation
from plywise.networks.observation_encoder import ObservationEncoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class CuriosityOptions(Options):
    curiosity: bool = option(
        False, "adds an intrinsic reward (ICM) for transitions with a high prediction error"
    )
    curiosity_weight: float = option(
        0.01,
        "typical magnitude of the intrinsic reward, in environment reward units",
        above=0,
        active_when=is_set("curiosity"),
    )
    curiosity_centred: bool = option(
        False,
        "subtracts the mean from the intrinsic reward, which can favour early termination",
        active_when=is_set("curiosity"),
    )
    curiosity_encoder: int | Literal["auto"] = option(
        "auto",
        "size of the learned curiosity features; 0 predicts raw observations; auto is 64 for "
        "images, otherwise 0",
        low=0,
        active_when=is_set("curiosity"),
    )
    curiosity_hidden_sizes: tuple[int, ...] = option(
        (64,),
        "hidden layer sizes of the curiosity networks",
        low=1,
        active_when=is_set("curiosity"),
    )
    curiosity_learning_rate: float = option(
        1e-3, "learning rate of the curiosity networks", above=0, active_when=is_set("curiosity")
    )

    def get_curiosity_feature_size(self, encoder: ObservationEncoder) -> int:
        """Resolves `curiosity_encoder` for the observation fields of `encoder`."""
        if self.curiosity_encoder == 0 and encoder.input_descriptions:
            raise UsageError(
                "curiosity_encoder must be positive for image observations unless image_layout "
                "is flat, got 0"
            )
        return (
            64 * bool(encoder.input_descriptions)
            if self.curiosity_encoder == "auto"
            else self.curiosity_encoder
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFreeOptions(LearningOptions):
    encoder_options = OptionGroup(EncoderOptions)
    curiosity_options = OptionGroup(CuriosityOptions)
    reward_scale: float | Literal["auto"] = option(
        "auto",
        "reward multiplier; auto normalises the critic's targets from running reward statistics",
        above=0,
    )
    hidden_sizes: tuple[int, ...] = option((64, 64), "hidden layer sizes of each network", low=1)
    activation: Activation = option(
        "tanh",
        "activation function of the hidden layers",
        active_when=is_set("hidden_sizes", "without hidden layers"),
    )
    normalise_observations: bool = option(
        True, "normalises observations by their running mean and standard deviation"
    )
    recurrent: bool = option(False, "adds a recurrent layer (GRU) to the networks")
    memory_size: int = option(
        64, "size of the recurrent state", low=1, active_when=is_set("recurrent")
    )
    sequence_length: int = option(
        16,
        "sequence length of truncated backpropagation through time, in steps",
        low=1,
        high=10_000,
        active_when=is_set("recurrent"),
    )

    @abc.abstractmethod
    def build(self, spec: Spec) -> Agent: ...

    def require_one_player(self, spec: Spec) -> None:
        if spec.players > 1:
            raise UsageError(
                f"this game has {spec.players} players, but {type(self).__name__} supports only "
                "one; use muzero or alphazero for two-player games"
            )

    @property
    def has_layer_norm(self) -> bool:
        """Whether the image encoders apply layer normalisation."""
        return False

    def make_encoder(self, spec: Spec, *, is_privileged: bool = False) -> ObservationEncoder:
        """Returns an encoder, which reads `spec.privileged_keys` only if `is_privileged`."""
        self.require_one_player(spec)
        memory_size = self.memory_size * self.recurrent
        return self.encoder_options.build_encoder(
            spec,
            normalise=self.normalise_observations,
            memory_size=memory_size,
            is_privileged=is_privileged,
            layer_norm=self.has_layer_norm,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropyTargetOptions(Options):
    entropy_per_dimension: float = option(
        -1.0,
        "target entropy per continuous action dimension, with actions scaled to [-1, 1]",
        active_when=HAS_CONTINUOUS_ACTIONS,
    )
    entropy_share: float = option(
        0.7,
        "target entropy of discrete actions, as a fraction of the maximum entropy",
        above=0,
        high=0.99,
        active_when=HAS_DISCRETE_ACTIONS,
    )
    initial_temperature: float = option(0.05, "initial entropy temperature (alpha)", above=0)
    temperature_learning_rate: float = option(
        3e-3, "learning rate of the logarithm of the entropy temperature", low=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetNoiseOptions(Options):
    target_noise: float = option(
        0.2, "standard deviation of the target policy smoothing noise", low=0
    )
    target_noise_limit: float = option(
        0.5,
        "clipping limit of the target policy smoothing noise",
        above=0,
        active_when=differs_from("target_noise", 0),
    )
